"""A mixture of experts on a CPU."""

from manylora.ops.reference.experts import ReferenceExperts


class CpuExperts(ReferenceExperts):
    """The reference's loop over experts. With `CpuLinear`, its GEMMs take our kernels."""
