"""Running on Slurm: a chain of job arrays, whose tasks each run their share on the local runner."""
