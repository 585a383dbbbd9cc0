"""An answer as a message of Anthropic's API, whole or as a stream of events.

The message's content is a list of *blocks*: thinking, text and tool calls. `adapter_digest`, the
hash of the adapter's content, tells the client which version has answered.
"""

import uuid
from collections.abc import AsyncIterator, Iterator

from manylora.frontend.frontend import Frontend
from manylora.frontend.generation import Generation
from manylora.frontend.text.chat_messages import arguments_as_object
from manylora.server.api.anthropic.request import MessagesCall
from manylora.server.api.anthropic.signatures import make_signature
from manylora.server.api.via_chat.blocks import Block, BlockSplitter, Step
from manylora.server.api.via_chat.request import Json
from manylora.server.errors import ErrorInfo

#: For each kind of block, the type of its deltas and their field for the new text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    424: "api_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(info: ErrorInfo) -> tuple[int, Json]:
    """The form of Anthropic's errors, in a reply and in a stream alike."""
    otherwise = "invalid_request_error" if info.status < 500 else "api_error"
    error = {"type": _ERROR_TYPES.get(info.status, otherwise), "message": info.message}
    return info.status, {"type": "error", "error": error}


class MessageReply:
    """The reply to one request. Use either `whole` or `events`, once."""

    def __init__(self, call: MessagesCall, generation: Generation, frontend: Frontend) -> None:
        self._call = call
        self._generation = generation
        [self._choice] = generation.choices
        self._model = call.body.model or frontend.names[0]
        self._max_model_len = frontend.engine.info.max_model_len
        self._splitter = BlockSplitter()
        thinking = call.body.thinking
        self._omits_thoughts = thinking is not None and thinking.display == "omitted"

    async def whole(self) -> Json:
        await self._generation.finish()
        steps = self._splitter.add(self._choice.take())
        content = [self._content_block(step.block) for step in steps if step.action == "end"]
        return self._empty_message() | {"content": content, "usage": self._usage()} | self._stop()

    async def events(self) -> AsyncIterator[list[Json]]:
        """The stream's events, in batches as `send_events` takes them."""
        yield [{"type": "message_start", "message": self._empty_message()}]
        async for delta in self._generation:
            yield [event for step in self._splitter.add(delta) for event in self._events_of(step)]
        ending = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield [ending, {"type": "message_stop"}]

    def _events_of(self, step: Step) -> Iterator[Json]:
        block = step.block
        is_thinking = block.kind == "reasoning"

        def event(name: str, **fields: Json) -> Json:
            return {"type": f"content_block_{name}", "index": block.index, **fields}

        if step.action == "start":
            unsigned = {"signature": ""} if is_thinking else {}
            yield event("start", content_block=self._content_block(block) | unsigned)
        elif step.action == "end":
            if is_thinking:
                signature = self._content_block(block)["signature"]
                yield event("delta", delta={"type": "signature_delta", "signature": signature})
            yield event("stop")
        elif not (is_thinking and self._omits_thoughts):
            delta_type, text_field = _DELTAS[block.kind]
            yield event("delta", delta={"type": delta_type, text_field: step.fragment})

    def _content_block(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            call_id = f"toolu_{uuid.uuid4().hex[:24]}"
            return {"type": "tool_use", "id": call_id, "name": block.name, "input": _input(block)}
        # Thoughts that are not displayed travel in the signature. The client sends that back with
        # its next request, so the model sees them again.
        if self._omits_thoughts:
            return {"type": "thinking", "thinking": "", "signature": make_signature(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": make_signature("")}

    def _empty_message(self) -> Json:
        return {
            "id": self._call.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "adapter_digest": self._choice.adapter_digest,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._prompt_usage() | {"output_tokens": 0},
        }

    def _stop(self) -> Json:
        choice = self._choice
        if isinstance(choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        if choice.finish_reason == "length":
            fills_context = len(choice.prompt) + len(choice.token_ids) >= self._max_model_len
            is_shortened = fills_context and len(choice.token_ids) != self._call.body.max_tokens
            reason = "model_context_window_exceeded" if is_shortened else "max_tokens"
        else:
            reason = "tool_use" if self._splitter.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _prompt_usage(self) -> Json:
        """Unlike OpenAI's, Anthropic's `input_tokens` leave out those that were cached."""
        cached_tokens = self._choice.cached_tokens
        return {
            "input_tokens": len(self._choice.prompt) - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        return self._prompt_usage() | {
            "output_tokens": len(self._choice.token_ids),
            "output_tokens_details": {"thinking_tokens": self._choice.reasoning_tokens},
        }


def _input(call: Block) -> Json:
    """A call's arguments. The API has only an object for them, whatever the model wrote."""
    arguments = arguments_as_object(call.text or "{}")
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": call.text}
