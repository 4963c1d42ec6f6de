"""`python -m beam_tok.warm` compiles every kernel into numba's cache, so that no run has to."""

from beam_tok.corpus.dedup.minhash import warm_minhash
from beam_tok.curation.registry import STEPS, step_class
from beam_tok.curation.warm import warm

if __name__ == "__main__":
    warm(map(step_class, STEPS))
    warm_minhash()
