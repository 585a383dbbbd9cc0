"""The reference ops need no work lists: they loop over `Batch.spans` on the host."""

from manylora.ops.batch import GraphKey, Ints, Spans
from manylora.ops.interfaces import WorkLists


class ReferenceWorkLists(WorkLists):
    def capacity(self, key: GraphKey) -> dict[str, int]:
        return {}

    def build(self, key: GraphKey, spans: Spans) -> dict[str, Ints]:
        return {}
