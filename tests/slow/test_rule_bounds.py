import os
import subprocess
import sys
from pathlib import Path


def test_the_steps_kernels_stay_inside_their_arrays(tmp_path):
    """They are compiled anew, with a check at every index, and for a processor without vector extensions."""
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    files = [
        f"tests/curation/test_{name}.py"
        for name in ("words", "fineweb_rules", "fineweb2", "decontaminate", "pii", "code")
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | checked, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
