"""The reference ops need no work lists: they loop over `Batch.spans` on the host.

A *work list* is a plan of a step in int32 words, which the host builds for CUDA kernels to read.
"""

from manylora.ops.batch import GraphKey, Ints, Spans
from manylora.ops.interfaces import WorkLists


class ReferenceWorkLists(WorkLists):
    def capacity(self, key: GraphKey) -> dict[str, int]:
        return {}

    def build(self, key: GraphKey, spans: Spans) -> dict[str, Ints]:
        return {}
