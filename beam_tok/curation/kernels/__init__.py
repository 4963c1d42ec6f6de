"""Loops over text that numba compiles. Importing numba is slow, so a step imports its kernels only in `load`."""
