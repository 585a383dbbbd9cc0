"""Triton kernels. Each launch depends on the step's shape alone, so graphs can replay it."""
