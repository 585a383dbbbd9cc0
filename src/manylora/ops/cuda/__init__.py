"""The ops on NVIDIA GPUs. These modules allocate outputs and launch the Triton code in `kernels/`.

Each launch depends on the step's `GraphKey` alone, so a CUDA graph can replay it. What changes from
step to step reaches the kernels through the work lists.
"""
