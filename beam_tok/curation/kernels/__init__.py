"""Loops over text that numba compiles. Importing numba is slow, so steps import these when they load."""
