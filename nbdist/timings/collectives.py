from nbdist.timings.stored import CollectivesResult as CollectivesResult
