"""Writing a finished output in the formats that other trainers read."""

from beam_tok.exports.exporting import export
from beam_tok.exports.record import Export

__all__ = ["Export", "export"]
