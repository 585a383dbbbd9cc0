"""The child knows only the names that it has used. These add the rest to what it lists."""

import asyncio
from typing import Any

from manylora.cluster.calls import ADAPTERS, Call, Reply, json_reply
from manylora.cluster.child import Child
from manylora.cluster.managing import TRIAL
from manylora.cluster.mirror import Mirror
from manylora.cluster.table import Record
from manylora.spec.messages import Activity

Card = dict[str, Any]
_MODELS = "/v1/models"
_NO_TRAFFIC = dict.fromkeys(
    ("requests", "prompt_tokens", "generated_tokens", *Activity.__struct_fields__), 0
)


def is_listing(call: Call) -> bool:
    lists = f"{call.path}/".startswith((f"{_MODELS}/", ADAPTERS))
    return lists and call.method == "GET"


class Lister:
    def __init__(self, child: Child, mirror: Mirror) -> None:
        self._child, self._mirror = child, mirror

    async def answer(self, call: Call) -> Reply:
        await self._mirror.settle(pins=False)
        reply, models = await self._child.ask(call), call.path.startswith(_MODELS)
        if call.path in (_MODELS, ADAPTERS.rstrip("/")):
            return await self._all(reply, models) if reply.status == 200 else reply
        given = call.path.removeprefix(f"{_MODELS}/" if models else ADAPTERS)
        names = self._child.adapters(given) if models else [given]
        record = next(filter(None, map(self._mirror.table.live, names)), None)
        if record is None or reply.status not in (200, 404):
            return reply
        return json_reply(self._card(record, reply.json() if reply.status == 200 else {}, models))

    async def with_loaded(self, reply: Reply) -> Reply:
        """SGLang's adapter routes list every name."""
        if reply.status not in (200, 400) or "loaded_adapters" not in (body := reply.json()):
            return reply
        await self._mirror.settle(pins=False)
        cards = (await self._child.order("GET", ADAPTERS.rstrip("/"))).json()["data"]
        loaded = {card["id"]: card["source"] for card in cards if not card["id"].startswith(TRIAL)}
        loaded |= {each.name: each.source for each in self._records()}
        loaded |= {name: "__tensor__" for name, source in loaded.items() if source == "<upload>"}
        return reply.holding(body | {"loaded_adapters": loaded})

    def _records(self) -> list[Record]:
        return [record for record in self._mirror.table.records.values() if record.live]

    async def _all(self, reply: Reply, models: bool) -> Reply:
        def merge(records: list[Record]) -> Reply:
            body = reply.json()
            cards = {card["id"]: card for card in body["data"] if not card["id"].startswith(TRIAL)}
            cards |= {r.name: self._card(r, cards.get(r.name, {}), models) for r in records}
            for card in () if models else cards.values():
                card.setdefault("traffic", _NO_TRAFFIC)
            return reply.holding(body | {"data": list(cards.values())})

        return await asyncio.to_thread(merge, self._records())

    def _card(self, record: Record, local: Card, models: bool) -> Card:
        card = {"id": record.name, "created": record.created}
        if models:
            card |= {"root": record.source, "parent": self._child.bases[0], "max_model_len": None}
            return self._child.base_card | card
        local = local if self._mirror.holds(record.name) == record else {}
        card |= {"object": "adapter", "source": record.source, "pinned": record.pinned}
        card |= {"digest": record.digest, "rank": record.rank}
        return {"bytes": None, "place": "source"} | local | card
