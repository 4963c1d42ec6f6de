"""Normalizing and filtering text."""
