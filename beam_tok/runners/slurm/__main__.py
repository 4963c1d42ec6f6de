"""Starts a Slurm task. The arguments are the submission's folder and the number of the phase."""

import os
import sys

from beam_tok.runners.startup import exit_at_once, import_arrow_quickly, importing_quickly, silence_beam

silence_beam()
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
import_arrow_quickly()
with importing_quickly():
    from beam_tok.runners.slurm.task import run_task
exit_at_once(run_task(sys.argv[1], int(sys.argv[2])))
