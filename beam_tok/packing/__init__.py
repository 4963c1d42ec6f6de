"""Packing documents into rows."""
