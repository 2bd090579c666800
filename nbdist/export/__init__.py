"""From a notebook to a script for torchrun, and a job script for sbatch. No cell is run."""
