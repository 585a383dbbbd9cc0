"""What all pooling routes do: read a body, make its queries, run them, and begin the reply.

A `Query` is one input with its adapter. A `PooledChoice` is a query's finished sequence, from which
its vectors are read.
"""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aiohttp import web

from manylora.frontend.pooling.vectors import PooledChoice, finished_choices
from manylora.frontend.query import NO_NEW_TOKENS, Chat, PoolingOptions, Query, check_unicode
from manylora.server.api.field_sizes import check_size
from manylora.server.api.fields import read_struct
from manylora.server.api.openai.request import MAX_ID_CHARS, select_adapter
from manylora.server.api.openai.routes import read_fields_and_headers
from manylora.server.api.pooling.schema import (
    INPUT_FIELDS,
    POOLING_FIELDS,
    REPLACED_FIELDS,
    PoolingBody,
)
from manylora.server.http import FRONTEND
from manylora.server.serving import generating
from manylora.spec.errors import RequestError

BodyT = TypeVar("BodyT", bound=PoolingBody)
MAX_VALUES = 2**25  # numbers in the results of one request, which are held until they are sent


@dataclass
class PoolingCall(Generic[BodyT]):
    """A request whose body has been read."""

    request: web.Request
    body: BodyT
    adapter: str | dict[str, float] | None  # a name, several with weights, or the base model
    id: str  # the reply's

    @classmethod
    async def read(
        cls, request: web.Request, kind: type[BodyT], id_prefix: str
    ) -> "PoolingCall[BodyT]":
        """Read the body as the struct `kind`. The reply's id will start with `id_prefix`."""
        frontend = request[FRONTEND]
        fields = await read_fields_and_headers(request)
        for name in INPUT_FIELDS:  # they have the limits of a completion's `prompt`
            check_size("prompt", fields.get(name), name, frontend)
        for name, replacement in REPLACED_FIELDS.items():
            if fields.get(name) is not None:
                raise RequestError(f"{name} is not supported; use {replacement}.", name)
        body = read_struct(fields, kind, frontend, POOLING_FIELDS)
        if isinstance(body.lora_path, list):
            raise RequestError("lora_path must be one name on this route.", "lora_path")
        given_id = body.request_id or uuid.uuid4().hex
        check_unicode(given_id, "request_id")
        if len(given_id) > MAX_ID_CHARS:
            raise RequestError(f"request_id has more than {MAX_ID_CHARS} characters.", "request_id")
        adapter = select_adapter(body, body.lora_path, frontend)
        return cls(request, body, adapter, f"{id_prefix}-{given_id}")

    def query(self, prompt: str | list[int] | Chat, options: PoolingOptions) -> Query:
        body = self.body
        return Query(
            prompt,
            NO_NEW_TOKENS,
            adapter=self.adapter,
            cache_salt=body.cache_salt,
            add_special_tokens=body.add_special_tokens,
            priority=body.priority,
            truncate=body.truncate_prompt_tokens,
            truncate_side=body.truncation_side,
            pooling=options,
        )

    async def run(self, queries: Sequence[Query], field: str) -> list[PooledChoice]:
        """Run the queries to their end. An error about an input blames the request's `field`."""
        try:
            ids = [self.body.request_id or self.id]
            async with generating(self.request, queries, ids) as generation:
                choices = generation.choices
                count = sum(each.num_values for each in choices if isinstance(each, PooledChoice))
                if count > MAX_VALUES:
                    raise RequestError(
                        f"the results would hold {count} numbers; the limit is {MAX_VALUES}. Send "
                        "fewer or shorter inputs at once.",
                        field,
                    )
                await generation.finish()
                return finished_choices(choices)
        except RequestError as error:
            if error.param == "prompt":
                error.param = field
            raise

    def reply(self, choices: Sequence[PooledChoice]) -> dict[str, Any]:
        """The fields that all replies have."""
        prompt_tokens = sum(len(choice.prompt) for choice in choices)
        cached_tokens = sum(choice.cached_tokens for choice in choices)
        base_name = self.request[FRONTEND].names[0]
        model = self.adapter if isinstance(self.adapter, str) else self.body.model or base_name
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "adapter_digest": choices[0].adapter_digest,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": 0,
                "total_tokens": prompt_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            },
        }
