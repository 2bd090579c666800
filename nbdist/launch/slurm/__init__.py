"""Agents in a Slurm job: a new one, the one that the notebook is in, or one named by --jobid."""
