"""Exact and near dedup."""
