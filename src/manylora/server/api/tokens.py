"""`/tokenize` and `/detokenize`, in vLLM's, SGLang's and LoRAX's shapes."""

import asyncio
from typing import Any, Literal

import msgspec
from aiohttp import web

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat, for_each
from manylora.frontend.results import Tokens
from manylora.server.api.field_table import PROMPT_FIELDS, SELECTOR_FIELDS
from manylora.server.api.fields import read_struct
from manylora.server.api.lorax.selection import default_adapter
from manylora.server.api.openai.chat import read_chat
from manylora.server.api.openai.request import select_adapter
from manylora.server.api.openai.schema import AdapterChoice, ChatBody, FunctionName, ToolChoice
from manylora.server.errors import lorax_error
from manylora.server.http import FRONTEND, json_response, read_fields
from manylora.server.model_names import one_model_name, resolve
from manylora.server.routes import ERROR_FORMATTER, Route
from manylora.spec.errors import RequestError


class TokenizeParameters(msgspec.Struct, frozen=True):
    """What matters to the tokenizer in LoRAX's `parameters`."""

    adapter_id: str = ""


class TokenizeBody(AdapterChoice, kw_only=True):
    """It has one of `prompt`, `inputs` and `messages`."""

    prompt: str | list[str] | None = None
    inputs: str | None = None  # LoRAX's
    parameters: TokenizeParameters = TokenizeParameters()
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    # The fields of `ChatBody` that go into the prompt.
    messages: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    functions: list[dict[str, Any]] = msgspec.field(default_factory=list)
    function_call: Literal["none", "auto"] | FunctionName = "auto"
    reasoning_effort: str | None = None


class DetokenizeBody(AdapterChoice, kw_only=True):
    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None


async def _tokenize(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    fields = await read_fields(request)
    if len(fields.keys() & {"prompt", "messages", "inputs"}) != 1:
        raise RequestError("give one of prompt, messages and inputs.", "prompt")
    if "inputs" in fields:
        request[ERROR_FORMATTER] = lorax_error
    body = read_struct(fields, TokenizeBody, frontend, PROMPT_FIELDS)
    body.adapter_id = one_model_name(body.adapter_id, body.parameters.adapter_id, frontend.names)
    if body.inputs is not None:
        return await _tokenize_as_lorax(request, body, body.inputs)

    prompts: list[str | Chat]
    if body.prompt is None:
        prompts = [read_chat(msgspec.convert(body, ChatBody, from_attributes=True))]
    elif isinstance(body.prompt, str):
        prompts = [body.prompt]
    else:
        prompts = [*body.prompt]
    adapters = _tokenizer_owners(body, len(prompts), frontend)
    results = [
        await frontend.tokenize(prompt, adapter, body.add_special_tokens, body.return_token_strs)
        for prompt, adapter in zip(prompts, adapters, strict=True)
    ]

    reply: dict[str, Any] = {
        "tokens": [result.ids for result in results],
        "count": [len(result.ids) for result in results],
    }
    if body.return_token_strs:
        reply["token_strs"] = [result.names for result in results]
    # A single prompt gets vLLM's reply: no outer lists, and `token_strs` even if it is null.
    if not isinstance(body.prompt, list):
        reply = {"token_strs": None} | {name: values[0] for name, values in reply.items()}
    return json_response(reply | {"max_model_len": frontend.engine.info.max_model_len})


async def _tokenize_as_lorax(request: web.Request, body: TokenizeBody, text: str) -> web.Response:
    """Reply with each token's span in the text. `--default-adapter` applies if none is named."""
    frontend = request[FRONTEND]
    if not (body.model or body.adapter_id or body.lora_path or body.adapters):
        body.adapter_id = default_adapter(request)
    [adapter] = _tokenizer_owners(body, 1, frontend)
    tokens = await frontend.tokenize(text, adapter, body.add_special_tokens, detail=True)
    return json_response(await asyncio.to_thread(_with_spans, tokens))


def _with_spans(tokens: Tokens) -> list[dict[str, Any]]:
    return [
        {"id": token_id, "text": tokens.text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in zip(tokens.ids, tokens.spans, strict=True)
    ]


async def _detokenize(request: web.Request) -> web.Response:
    frontend = request[FRONTEND]
    body = read_struct(await read_fields(request), DetokenizeBody, frontend, SELECTOR_FIELDS)
    entry_types = set(map(type, body.tokens))
    if len(entry_types) > 1:
        raise RequestError("tokens mixes token ids with lists of them.", "tokens")
    is_batch = list in entry_types
    id_lists: Any = body.tokens if is_batch else [body.tokens]
    adapters = _tokenizer_owners(body, len(id_lists), frontend)

    async def decode(skip_special_tokens: bool) -> str | list[str]:
        texts = [
            await frontend.detokenize(ids, adapter, skip_special_tokens)
            for ids, adapter in zip(id_lists, adapters, strict=True)
        ]
        return texts if is_batch else texts[0]

    if body.skip_special_tokens is None:
        # vLLM's `prompt` keeps special tokens by default, and SGLang's `text` does not.
        return json_response({"prompt": await decode(False), "text": await decode(True)})
    text = await decode(body.skip_special_tokens)
    return json_response({"prompt": text, "text": text})


def _tokenizer_owners(choice: AdapterChoice, count: int, frontend: Frontend) -> list[str | None]:
    """For each of `count` prompts, the adapter whose tokenizer applies, or None for the base's."""
    owners = []
    for lora_path in for_each(choice.lora_path, count, "lora_path"):
        adapter = select_adapter(choice, lora_path, frontend)
        if isinstance(adapter, dict):
            # Several adapters at once use the base's tokenizer, but an unknown one is still a 404.
            for member in adapter:
                resolve("", member, frontend.names, frontend.adapters)
            adapter = None
        owners.append(adapter)
    return owners


ROUTES = [
    Route(
        "POST", prefix + path, handler, "api", summary, body, second_dialect=("inputs", lorax_error)
    )
    for prefix in ("", "/v1")
    for path, handler, summary, body in (
        ("/tokenize", _tokenize, "A text's or a chat's tokens", TokenizeBody),
        ("/detokenize", _detokenize, "The text of tokens", DetokenizeBody),
    )
]
