"""`python -m beam_tok.warm` compiles every kernel into numba's cache, so that no run has to."""

import gc
import os
import sys
import threading
from collections.abc import Iterable

from beam_tok.curation.step import Step
from beam_tok.pipeline.steps import STEPS, step_class
from beam_tok.pipeline.warm import load_in_turn, warm
from beam_tok.runners.startup import import_arrow_quickly


def _steps(names: Iterable[str]) -> list[Step]:
    return [kind.model_construct() for kind in map(step_class, names) if issubclass(kind, Step)]


def compile_for_launcher() -> None:
    """Compile the steps that the command line names, and exit. This is the second process of `warm`."""

    def exit_with_launcher() -> None:
        os.read(0, 1)  # the launcher holds the other end of standard input
        os._exit(1)

    threading.Thread(target=exit_with_launcher, daemon=True).start()
    import_arrow_quickly()
    gc.disable()
    load_in_turn(_steps(sys.argv[1:]))
    os._exit(0)  # an orderly exit would keep the launcher waiting


if __name__ == "__main__":
    warm(_steps(STEPS))
