"""How `/v1/adapters` describes an adapter to one caller, with its versions and its split.

An adapter is an `Entry` once this server has read its files, and `Unread` before. Its *digest* is
the hash of its content, and its *place* is the nearest of device, host and source that has it. A
*split* is a name that divides its traffic between *arms*.

A *full name* includes the prefix `ID/` of the tenant that owns it, which that tenant does not see.
"""

from dataclasses import dataclass
from typing import Any

from aiohttp import web

from manylora.adapters.registry.registry import Entry, Unread
from manylora.adapters.registry.view import AdapterView
from manylora.adapters.storage.records import (
    Arm,
    NameRecord,
    UsageCounts,
    UsageFilter,
    Version,
    arm_key,
)
from manylora.server.api.usage import read_usage
from manylora.server.hosting.ledger import HOUR
from manylora.server.http import printable
from manylora.server.metrics.counters import COUNTERS, Usage
from manylora.server.tracking.open_requests import OPEN_REQUESTS
from manylora.spec.messages import Activity, Place, Stats

Json = dict[str, Any]


@dataclass
class Cards:
    """Its adapters are as the caller's `view` gives them, under the caller's names."""

    request: web.Request
    view: AdapterView
    places: dict[str, Place]  # the engine's, by digest

    def listed(self, adapter: Entry | Unread, stats: Stats) -> Json:
        """An entry of the list. The traffic of a shared adapter would tell of other tenants."""
        full_name = self.view.full_name(adapter.name)
        is_own = self.view.owns(full_name)
        traffic = self._traffic(full_name, adapter, stats) if is_own else None
        return self._card(adapter, full_name) | {"traffic": traffic}

    async def detailed(self, adapter: Entry | Unread) -> Json:
        """One adapter with its versions, and with the counts of each arm if it is a split."""
        full_name = self.view.counted_name(adapter.name)
        card = self._card(adapter, full_name)
        card["versions"] = self._versions(full_name)
        split = self.view.record(full_name).split
        if split is not None and card["split"] is not None:
            since = UsageFilter(split.created // HOUR * HOUR, 2**62, adapter=full_name)
            counts = {arm_key(split, arm): UsageCounts() for arm in split.arms}
            for key, row in (await read_usage(self.request, since)).items():
                if key.arm in counts:
                    counts[key.arm] = counts[key.arm].plus(row)
            for arm_card, total in zip(card["split"], counts.values(), strict=True):
                arm_card |= total._asdict()
        return card

    def _card(self, adapter: Entry | Unread, full_name: str) -> Json:
        record = self.view.record(full_name)
        place = self.places.get(adapter.digest) if isinstance(adapter, Entry) else None
        arms = None
        if record.split is not None and self.view.owns(full_name):
            arms = [self._arm(arm) for arm in record.split.arms]
        return {
            "id": adapter.name,
            "object": "adapter",
            "source": printable(adapter.source),
            "created": adapter.created,
            "pinned": adapter.pinned,
            "shared": record.shared,
            "digest": adapter.digest,
            "rank": adapter.rank,
            "kind": adapter.kind,
            "bytes": place.bytes if place else None,
            "place": place.tier if place else "source",
            "split": arms,
        }

    def _arm(self, arm: Arm) -> Json:
        """`model` is what a `PUT` of the split would call this arm."""
        name = self.view.short_name(arm.name)
        version = self.view.record(arm.name).version(arm.version) if arm.version else None
        digest = version.digests[-1] if version else None
        model = f"{name}@{digest}" if digest else name
        return {"model": model, "adapter": name, "digest": digest, "weight": arm.weight}

    def _versions(self, full_name: str) -> list[Json]:
        record = self.view.record(full_name)
        return [self._version(version, record) for version in self.view.versions(full_name)]

    def _version(self, version: Version, record: NameRecord) -> Json:
        """Describe one load of a name. It is `present` if it is the one that the name serves now.

        It has a digest for each dtype and base model that has served it, with the latest last.
        """
        return {
            "digest": version.digests[-1] if version.digests else None,
            "digests": version.digests,
            "present": version == record.present,
            "source": printable(self.view.shown_source(version.source)),
            "created": version.created,
            "rank": version.rank or None,
            "bytes": version.files.size,
        }

    def _traffic(self, full_name: str, adapter: Entry | Unread, stats: Stats) -> dict[str, int]:
        """An adapter's counts. Requests are counted by its name, and pool copies by its weights."""
        app = self.request.app
        open_requests = app[OPEN_REQUESTS]
        activity = stats.adapters.get(adapter.digest) if isinstance(adapter, Entry) else None
        activity = activity or Activity()
        return usage_counts(app[COUNTERS].adapters.get(full_name)) | {
            "running": open_requests.running_by_name[full_name],
            "waiting": open_requests.queue.waiting_by_name[full_name],
            "loads": activity.loads,
            "evictions": activity.evictions,
        }


def usage_counts(usage: Usage | None) -> dict[str, int]:
    """The `traffic` counts of an adapter or the base model. None means no request so far."""
    fields = ("requests", "prompt_tokens", "generated_tokens")
    return {field: getattr(usage, field) if usage else 0 for field in fields}
