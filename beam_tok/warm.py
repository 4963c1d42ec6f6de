"""`python -m beam_tok.warm` compiles every kernel into numba's cache, so that no run has to."""

from beam_tok.curation.step import Step
from beam_tok.pipeline.steps import STEPS, step_class
from beam_tok.pipeline.warm import warm

if __name__ == "__main__":
    warm(kind.model_construct() for kind in map(step_class, STEPS) if issubclass(kind, Step))
