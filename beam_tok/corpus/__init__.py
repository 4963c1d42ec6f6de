"""Decisions over the whole corpus: copies, the validation split, the mix and the order."""
