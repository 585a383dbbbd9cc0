"""A completions or chat body, to the frontend's queries."""

from typing import Any

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat, Query, read_mix
from manylora.server.bodies import convert
from manylora.server.names import resolve
from manylora.server.openai.schema import UNSUPPORTED, Body, ChatBody, CompletionBody
from manylora.spec.errors import RequestError
from manylora.spec.sampling import MAX_LOGPROBS, Sampling

MAX_CHOICES = 4096  # prompts times n
MAX_PROMPT_SIZE = 2**25  # characters or token ids of all prompts, times n
_COMPLETION_TOKENS = 16


class Call(msgspec.Struct, frozen=True):
    body: Body
    queries: list[Query]


def read_call(fields: dict[str, Any], kind: type[Body], frontend: Frontend) -> Call:
    for name, value in fields.items():
        if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            raise RequestError(f"{name} is not supported; leave it out.", name)
    body = convert(fields, kind)
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of is not supported; use n, and choose among them.", "best_of")
    prompts: list[str | list[int] | Chat]
    if isinstance(body, ChatBody):
        prompts, options = [_chat(body)], _chat_options(body)
    else:
        assert isinstance(body, CompletionBody)
        prompts, options = [*_prompts(body)], _completion_options(body)
    sampling = Sampling(**frontend.base.sampling | _shared_options(body) | options)
    _check_size(prompts, sampling.n)
    per_prompt = [
        _for_each(getattr(body, name), len(prompts), name)
        for name in ("lora_path", "cache_salt", "extra_key")
    ]
    queries = [
        Query(
            prompt,
            sampling,
            _adapter(body, lora_path, frontend),
            _salt(salt, extra_key),
            body.add_special_tokens,
        )
        for prompt, lora_path, salt, extra_key in zip(prompts, *per_prompt, strict=True)
    ]
    return Call(body, queries)


def _adapter(
    body: Body, lora_path: str | None, frontend: Frontend
) -> str | dict[str, float] | None:
    name = resolve(body.model, lora_path, frontend.names, frontend.registry)
    if not body.adapters:
        return name
    if name is not None:
        raise RequestError(
            f"adapters is a mix on the base model, but the request also names {name!r:.300}. "
            f"Set model to {frontend.names[0]!r}, and put all adapters in the mix.",
            "adapters",
        )
    return read_mix(body.adapters)


def _shared_options(body: Body) -> dict[str, Any]:
    options = {
        name: value
        for name in Sampling.__struct_fields__
        if name in Body.__struct_fields__ and (value := getattr(body, name)) is not None
    }
    return options | {
        "ignore_eos": body.ignore_eos or body.ignore_eos_token,
        "include_stop_str_in_output": body.include_stop_str_in_output or body.no_stop_trim,
        "stop": body.stop or (),
    }


def _completion_options(body: CompletionBody) -> dict[str, Any]:
    return {
        "max_tokens": _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens,
        "logprobs": body.logprobs,
        "prompt_logprobs": body.logprobs if body.echo else None,
    }


def _chat_options(body: ChatBody) -> dict[str, Any]:
    if not 0 <= body.top_logprobs <= MAX_LOGPROBS:
        raise RequestError(f"top_logprobs must be from 0 to {MAX_LOGPROBS}.", "top_logprobs")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    newer = body.max_completion_tokens
    return {
        "max_tokens": body.max_tokens if newer is None else newer,
        "logprobs": body.top_logprobs if body.logprobs else None,
    }


def _chat(body: ChatBody) -> Chat:
    if body.echo:
        raise RequestError("echo is not supported in a chat; leave it out.", "echo")
    opens_turn, continues = body.add_generation_prompt, body.continue_final_message
    if opens_turn and continues:
        raise RequestError(
            "add_generation_prompt and continue_final_message cannot both be true.",
            "continue_final_message",
        )
    opens_turn = not continues if opens_turn is None else opens_turn
    return Chat(body.messages, opens_turn, continues, body.chat_template_kwargs)


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    given: Any = body.prompt
    kinds = {int} if isinstance(given, str) else set(map(type, given))
    if int in kinds and len(kinds) > 1:
        raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
    return [given] if kinds <= {int} else given


def _check_size(prompts: list[str | list[int] | Chat], n: int) -> None:
    if (choices := len(prompts) * n) > MAX_CHOICES:
        raise RequestError(f"prompts times n is {choices}; the limit is {MAX_CHOICES}.", "prompt")
    size = n * sum(len(prompt) for prompt in prompts if not isinstance(prompt, Chat))
    if size > MAX_PROMPT_SIZE:
        raise RequestError(
            f"the prompts' length times n is {size}; the limit is {MAX_PROMPT_SIZE}.", "prompt"
        )


def _for_each(value: str | list[str | None] | None, count: int, name: str) -> list[str | None]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries, but there are {count} prompts.", name)
    return value


def _salt(salt: str | None, extra_key: str | None) -> str | None:
    """SGLang has two fields that divide the cache. The length keeps their border apart."""
    return f"{len(salt or '')}:{salt or ''}{extra_key}" if extra_key else salt
