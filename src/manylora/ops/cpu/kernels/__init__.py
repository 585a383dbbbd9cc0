"""The Numba kernels. The modules one folder up allocate their outputs and launch them.

A kernel's first argument is the number of its task, like a program id in Triton. Tensors arrive as
bare pointers. `vectors.py` has the SIMD operations, and `tiles.py` the inner loops of all GEMMs.
"""
