"""An answer as a response of OpenAI's Responses API, whole or as a stream of events.

Each *block* of the answer (a run of reasoning, a run of text, or a tool call) is one *item* of the
response's output. The first two hold their text in one *part*. `adapter_digest`, the hash of the
adapter's content, tells the client which version has answered.

Logprobs are iterators here, which `json_stream` writes.
"""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.generation import Generation
from manylora.frontend.results import Delta
from manylora.server.api.openai.logprobs import TokenNames, chat_logprobs
from manylora.server.api.responses.errors import responses_error
from manylora.server.api.responses.request import ResponsesCall
from manylora.server.api.responses.store import StoredResponse
from manylora.server.api.via_chat.blocks import Block, BlockSplitter, Step
from manylora.server.api.via_chat.request import Json
from manylora.server.errors import ErrorInfo, error_info
from manylora.spec.errors import ManyloraError

#: Stores a response under an id, and says whether there was space for it.
SaveResponse = Callable[[str, StoredResponse], bool]
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseReply:
    """The reply to one request. Use either `whole` or `events`, once."""

    def __init__(
        self,
        call: ResponsesCall,
        generation: Generation,
        frontend: Frontend,
        save: SaveResponse | None = None,
    ) -> None:
        """With `save`, the finished response is stored before the client learns of its end."""
        self._call = call
        self._body = call.body
        self._generation = generation
        [self._choice] = generation.choices
        self._model = call.body.model or frontend.names[0]
        self._save = save
        self._created = int(time.time())
        self._splitter = BlockSplitter()
        self._call_ids: dict[int, str] = {}  # by block
        self._event_count = 0
        # A text block has the logprobs of all tokens since the text block before it.
        self._token_names = TokenNames(self._choice.token_bytes, as_ids=False)
        self._token_count = 0  # in the deltas so far
        self._reported_tokens = 0  # how many of them belong to a text block
        self._tokens_by_block: dict[int, range] = {}

    async def whole(self) -> Json:
        await self._generation.finish()
        self._advance(self._choice.take())  # the events are not needed
        return self._finish()

    async def events(self) -> AsyncIterator[list[Json]]:
        """The stream's events, in batches as `send_events` takes them."""
        begun = self._response("in_progress")
        yield [self._event(name, response=begun) for name in ("created", "in_progress")]
        try:
            async for delta in self._generation:
                yield self._advance(delta)
        except ManyloraError as error:
            reason = {"code": "server_error", "message": error_info(error).message}
            failed = self._response("failed") | {"error": reason, "store": False}
            yield [self._event("failed", response=failed)]
            raise  # and `error_event` follows
        finished = self._finish()
        yield [self._event(finished["status"], response=finished)]

    def error_event(self, info: ErrorInfo) -> tuple[int, Json]:
        """The stream's `ErrorFormatter`. OpenAI's client raises only at the nested `error`."""
        status, body = responses_error(info)
        event = body["error"] | {"type": "error", "sequence_number": self._event_count}
        return status, event | body

    # The response

    def _finish(self) -> Json:
        """Store the finished response if that is wanted, and return it."""
        choice = self._choice
        if choice.finish_reason == "length":
            response = self._response("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed")
            response["completed_at"] = int(time.time())
        response["usage"] = {
            "input_tokens": len(choice.prompt),
            "input_tokens_details": {
                "cached_tokens": choice.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(choice.token_ids),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": len(choice.prompt) + len(choice.token_ids),
        }
        blocks = self._splitter.blocks
        if self._save is not None:
            # Logprobs are not stored: they would take a hundred times the space of their text.
            items = [self._item(block, with_logprobs=False) for block in blocks]
            body = msgspec.json.encode(response | {"output": items})
            # A later request that names this as its `previous_response_id` starts with these items.
            output = tuple(map(msgspec.json.encode, items))
            stored = StoredResponse(body, self._call.conversation, output)
            response["store"] = self._save(self._call.id, stored)
        return response | {"output": [self._item(block) for block in blocks]}

    def _response(self, status: str) -> Json:
        """The response without its output and usage. Most of it repeats the request."""
        body = self._body
        sampling = self._choice.query.sampling
        return {
            "id": self._call.id,
            "object": "response",
            "created_at": self._created,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self._model,
            "adapter_digest": self._choice.adapter_digest,
            "output": [],
            "usage": None,
            "store": self._save is not None,
            "previous_response_id": body.previous_response_id,
            "instructions": body.instructions,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_tool_calls": body.max_tool_calls,
            "text": body.text,
            "reasoning": {"effort": body.reasoning.effort, "summary": body.summary},
            "max_output_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_logprobs": body.top_logprobs,
            "truncation": "disabled",
            "background": False,
            "metadata": body.metadata,
            "user": body.user,
        }

    # Its items

    def _item_id(self, block: Block) -> str:
        return self._call.item_id(_ID_PREFIXES[block.kind], block.index)

    def _item(self, block: Block, is_done: bool = True, with_logprobs: bool = True) -> Json:
        """A block as an item. Unless `is_done`, it has no parts: a stream announces it that way.

        If the request asks for a summary of the reasoning, the whole reasoning is given as that.
        """
        status = "incomplete" if block.is_cut_off else "completed"
        item = {"id": self._item_id(block), "status": status if is_done else "in_progress"}
        if block.kind == "call":
            call_id = self._call_ids.setdefault(block.index, f"call_{uuid.uuid4().hex[:24]}")
            call = {"call_id": call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        parts = [self._part(block, with_logprobs)] if is_done else []
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": parts}
        if self._body.summary:
            return {"type": "reasoning", **item, "summary": parts}
        return {"type": "reasoning", **item, "summary": [], "content": parts}

    def _part(self, block: Block, with_logprobs: bool = True) -> Json:
        if block.kind == "reasoning":
            kind = "summary_text" if self._body.summary else "reasoning_text"
            return {"type": kind, "text": block.text}
        tokens = self._tokens_by_block.get(block.index) if with_logprobs else None
        logprobs = self._logprobs(tokens or range(0))
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, tokens: range) -> Iterable[Json]:
        """Those of the answer's tokens at these positions, if the request wants any."""
        positions = self._choice.logprobs(tokens.start) if tokens else None
        if positions is None:
            return []
        return chat_logprobs(positions[: len(tokens)], self._token_names)["content"]

    def _report_tokens(self, block: Block) -> range:
        """Give a text block the tokens that belong to none yet, and return their positions."""
        new = range(self._reported_tokens, self._token_count)
        self._reported_tokens = self._token_count
        first = self._tokens_by_block.get(block.index, new).start
        self._tokens_by_block[block.index] = range(first, self._token_count)
        return new

    # Its events

    def _advance(self, delta: Delta) -> list[Json]:
        """Take in what the answer has gained, and return the events that tell of it."""
        self._token_count += len(delta.token_ids)
        return [event for step in self._splitter.add(delta) for event in self._events_of(step)]

    def _event(self, name: str, /, **fields: Any) -> Json:
        event = {"type": f"response.{name}", "sequence_number": self._event_count, **fields}
        self._event_count += 1
        return event

    def _events_of(self, step: Step) -> Iterator[Json]:
        block = step.block
        if step.action == "start":
            item = self._item(block, is_done=False)
            yield self._event("output_item.added", output_index=block.index, item=item)
        yield from self._call_events(step) if block.kind == "call" else self._part_events(step)
        if step.action == "end":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _call_events(self, step: Step) -> Iterator[Json]:
        block = step.block
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if step.action == "grow":
            yield self._event("function_call_arguments.delta", **place, delta=step.fragment)
        elif step.action == "end":
            call = {"name": block.name, "arguments": block.text}
            yield self._event("function_call_arguments.done", **place, **call)

    def _part_events(self, step: Step) -> Iterator[Json]:
        block = step.block
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind == "reasoning" and self._body.summary:
            place["summary_index"] = 0
            part_name = "reasoning_summary_part"
            text_name = "reasoning_summary_text"
        else:
            place["content_index"] = 0
            part_name = "content_part"
            text_name = "output_text" if block.kind == "text" else "reasoning_text"

        if step.action == "start":
            yield self._event(f"{part_name}.added", **place, part=self._part(block))
            return
        logprobs: Json = {}
        if block.kind == "text":
            new_tokens = self._report_tokens(block)
            tokens = new_tokens if step.action == "grow" else self._tokens_by_block[block.index]
            logprobs["logprobs"] = self._logprobs(tokens)
        if step.action == "grow":
            yield self._event(f"{text_name}.delta", **place, delta=step.fragment, **logprobs)
        else:
            yield self._event(f"{text_name}.done", **place, text=block.text, **logprobs)
            yield self._event(f"{part_name}.done", **place, part=self._part(block))
