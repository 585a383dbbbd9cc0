"""Turns the body of a completions or chat request into queries.

A `Query` is one prompt with its sampling parameters and its adapter. A *mix* is several adapters
applied at once, each with a weight.
"""

import uuid
from typing import Any

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat, Query, check_unicode, for_each, read_mix
from manylora.server.api.fields import read_struct
from manylora.server.api.openai.chat import read_chat
from manylora.server.api.openai.constraints import read_constraint
from manylora.server.api.openai.schema import AdapterChoice, ChatBody, CompletionBody, OpenAIBody
from manylora.server.model_names import one_model_name, resolve
from manylora.spec.errors import RequestError
from manylora.spec.options import ServerOptions
from manylora.spec.sampling import Sampling

MAX_ID_CHARS = 256
_DEFAULT_COMPLETION_TOKENS = 16  # a chat's default is the rest of the context
#: Fields that have the same name and meaning in a body and in `Sampling`.
_SAMPLING_FIELDS = [
    name for name in Sampling.__struct_fields__ if name in OpenAIBody.__struct_fields__
]


class OpenAICall(msgspec.Struct, frozen=True):
    """A request that has been read and checked."""

    body: OpenAIBody
    queries: list[Query]
    id: str  # the reply's
    ids: list[str]  # by which it can be aborted: one, or one for each prompt
    #: How many of each prompt's sequences the reply holds, if `best_of` makes more than that.
    keep_best: int | None = None


def read_call(
    fields: dict[str, Any], kind: type[OpenAIBody], frontend: Frontend, options: ServerOptions
) -> OpenAICall:
    """Read the fields as a `CompletionBody` or a `ChatBody`, with the server's defaults."""
    body = read_struct(fields, kind, frontend)
    _apply_reply_options(body, options)

    prompts: list[str | list[int] | Chat]
    if isinstance(body, ChatBody):
        prompts = [read_chat(body)]
    else:
        assert isinstance(body, CompletionBody)
        prompts = [*_completion_prompts(body)]

    sampling = _sampling(body, frontend, options)
    keep_best = None
    # A `best_of` of 0 or 1 counts as not set, even if `n` is larger.
    if body.best_of not in (None, 0, 1, sampling.n):
        keep_best = sampling.n
        sampling = _with_candidates(sampling, body)

    count = len(prompts)
    lora_paths = for_each(body.lora_path, count, "lora_path")
    salts = for_each(body.cache_salt, count, "cache_salt")
    extra_keys = for_each(body.extra_key, count, "extra_key")
    queries = [
        Query(
            prompt,
            sampling,
            adapter=select_adapter(body, lora_paths[index], frontend),
            cache_salt=salts[index],
            extra_key=extra_keys[index],
            add_special_tokens=body.add_special_tokens,
            priority=body.priority,
            truncate=body.truncate_prompt_tokens,
            truncate_side=body.truncation_side,
        )
        for index, prompt in enumerate(prompts)
    ]
    reply_id, abort_ids = _request_ids(body, count)
    return OpenAICall(body, queries, reply_id, abort_ids, keep_best)


def select_adapter(
    choice: AdapterChoice, lora_path: str | None, frontend: Frontend
) -> str | dict[str, float] | None:
    """One prompt's adapter: a name, a mix, or None for the base model.

    `lora_path` is SGLang's field, and holds an adapter's name despite its spelling.
    """
    model = one_model_name(choice.model, choice.adapter_id, frontend.names)
    name = resolve(model, lora_path, frontend.names, frontend.adapters)
    if not choice.adapters:
        return name
    if name is not None:
        raise RequestError(
            f"adapters is a mix on the base model, but the request also names {name!r:.300}. "
            f"Set model to {frontend.names[0]!r}, and put all adapters in the mix.",
            "adapters",
        )
    return read_mix(choice.adapters)


def _apply_reply_options(body: OpenAIBody, options: ServerOptions) -> None:
    """Set the body's fields about the reply that follow from the server's flags or other fields."""
    if body.return_tokens_as_token_ids is None:
        body.return_tokens_as_token_ids = options.tokens_as_ids
    if options.always_usage:
        body.stream_options.include_usage = True
        body.stream_options.continuous_usage_stats = True
    if body.return_prompt_token_ids:
        body.return_token_ids = True


def _completion_prompts(body: CompletionBody) -> list[str | list[int]]:
    """`prompt` is a text, a list of token ids, or a list of those two."""
    prompt: Any = body.prompt
    if isinstance(prompt, str):
        return [prompt]
    entry_types = set(map(type, prompt))
    if entry_types <= {int}:
        return [prompt]
    if int in entry_types:
        raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
    return list(prompt)


def _sampling(body: OpenAIBody, frontend: Frontend, options: ServerOptions) -> Sampling:
    """The request's values win over `--default-sampling`, and that over the model's."""
    arguments: dict[str, Any] = {
        "max_tokens": None if isinstance(body, ChatBody) else _DEFAULT_COMPLETION_TOKENS
    }
    arguments["return_routed_experts"] = frontend.settings.return_routed_experts
    if options.model_sampling:
        arguments |= frontend.base.sampling
    arguments |= options.default_sampling
    requested = _requested_sampling(body) | _requested_logprobs(body) | read_constraint(body)
    arguments |= {name: value for name, value in requested.items() if value is not None}
    return Sampling(**arguments)


def _requested_sampling(body: OpenAIBody) -> dict[str, Any]:
    """Arguments of `Sampling`. None leaves one to its default."""
    arguments = {name: getattr(body, name) for name in _SAMPLING_FIELDS}
    if body.max_completion_tokens is not None:
        arguments["max_tokens"] = body.max_completion_tokens
    if body.ignore_eos_token:
        arguments["ignore_eos"] = True
    if body.no_stop_trim:
        arguments["include_stop_str_in_output"] = True
    # As in LoRAX, a temperature, top-k or top-p asks for sampling whatever `do_sample` says.
    shapes_distribution = (body.temperature, body.top_k, body.top_p) != (None, None, None)
    if body.do_sample is False and not shapes_distribution:
        arguments["temperature"] = 0
    if body.stop is not None:
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        arguments["stop"] = [stop for stop in stops if stop]  # OpenAI allows empty ones
    return arguments


def _requested_logprobs(body: OpenAIBody) -> dict[str, Any]:
    """Arguments of `Sampling`, from the fields in which the two routes differ."""
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return {"logprobs": body.top_logprobs if body.logprobs else None}
    assert isinstance(body, CompletionBody)
    if body.echo and body.logprobs is not None:
        # An echo's logprobs cover the prompt, which `prompt_logprobs` may ask about too.
        for_prompt = max(body.logprobs, body.prompt_logprobs or 0)
        return {"logprobs": body.logprobs, "prompt_logprobs": for_prompt}
    return {"logprobs": body.logprobs}


def _with_candidates(sampling: Sampling, body: OpenAIBody) -> Sampling:
    """Sample `best_of` sequences, with the logprobs by which the best are chosen."""
    assert body.best_of is not None
    if body.best_of < sampling.n:
        raise RequestError(f"best_of is {body.best_of}, which is less than n.", "best_of")
    if body.stream:
        raise RequestError("best_of above n cannot be streamed.", "best_of")
    return msgspec.structs.replace(sampling, n=body.best_of, logprobs=sampling.logprobs or 0)


def _request_ids(body: OpenAIBody, prompt_count: int) -> tuple[str, list[str]]:
    """The reply's id, and the ids by which the request can be aborted.

    SGLang's reply repeats `rid` as it is, and vLLM's has `request_id` behind its prefix.
    """
    if body.rid:
        param = "rid"
        abort_ids = [body.rid] if isinstance(body.rid, str) else body.rid
        reply_id = abort_ids[0]
    else:
        param = "request_id"
        prefix = "chatcmpl" if isinstance(body, ChatBody) else "cmpl"
        reply_id = f"{prefix}-{body.request_id or uuid.uuid4().hex}"
        abort_ids = [body.request_id or reply_id]
    if len(abort_ids) not in (1, prompt_count):
        raise RequestError(
            f"rid has {len(abort_ids)} entries, but there are {prompt_count} prompts.", param
        )
    for abort_id in abort_ids:
        check_unicode(abort_id, param)
        if len(abort_id) > MAX_ID_CHARS:
            raise RequestError(f"{param} has more than {MAX_ID_CHARS} characters.", param)
    return reply_id, abort_ids
