"""The ops on CPUs. These modules allocate outputs and launch the Numba code in `kernels/`.

The model's dtype is that of weights, adapters and the KV cache. Activations are always float32.
Each class extends its twin in `reference/`, and leaves to it the rare cases that have no kernel.
"""
