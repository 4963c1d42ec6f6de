"""Each step of the pipeline as a plain function. `beam_tok.transforms` only wires them in."""
