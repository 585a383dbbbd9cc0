"""The operations that layers are made of, in three back ends.

`interfaces.py` defines each kind of op once. `reference/` implements them in plain torch, `cuda/`
in Triton and `cpu/` in Numba, each with the same file names, and a `Backend` holds one of each
kind. To add a kind, write its interface, give `Backend` a field for it, and add a file to each
back end.
"""
