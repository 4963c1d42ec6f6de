"""What the steps of the `fineweb` preset share: their word splitter, and the kernels that measure text.

Kernels only count. Each step's module compares the counts with its limits. Only `limits` imports without numba.
"""
