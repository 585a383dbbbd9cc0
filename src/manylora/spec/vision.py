"""A vision tower's architecture."""

import msgspec

from manylora.spec.shards import Cutter, Site


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    def sites(self, cut: Cutter) -> dict[str, Site]:
        """Of the tower and its projector, by role."""
        raise NotImplementedError
