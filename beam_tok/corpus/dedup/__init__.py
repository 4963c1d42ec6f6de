"""Exact and near dedup."""

from beam_tok.corpus.dedup.rounds import DUPLICATE, NEAR_DUPLICATE, Dedup, bytes_for_a_document, copies_report

__all__ = ["DUPLICATE", "NEAR_DUPLICATE", "Dedup", "bytes_for_a_document", "copies_report"]
