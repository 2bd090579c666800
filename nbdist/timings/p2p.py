from nbdist.timings.stored import P2PResult as P2PResult
