"""Reading a finished output for training. Nothing here imports Beam or torch."""

from beam_tok.dataset.access import Dataset, open_dataset
from beam_tok.dataset.stream import Stream

__all__ = ["Dataset", "Stream", "open_dataset"]
