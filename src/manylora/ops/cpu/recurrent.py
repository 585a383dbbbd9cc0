"""Recurrent layers on a CPU."""

from manylora.ops.reference.recurrent import ReferenceRecurrent


class CpuRecurrent(ReferenceRecurrent):
    """The reference's torch form. The projections around it take our kernels."""
