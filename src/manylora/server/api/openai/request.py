"""A completions or chat body, to the frontend's queries."""

import uuid
from typing import Any

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Chat, Query, check_unicode, for_each, joint_salt, read_mix
from manylora.server.api.openai.constraints import read_constraint
from manylora.server.api.openai.schema import (
    UNSUPPORTED,
    ChatBody,
    CompletionBody,
    NamedTool,
    OpenAIBody,
)
from manylora.server.bodies import convert, refuse
from manylora.server.model_names import resolve
from manylora.server.serving import check_prompt_count
from manylora.spec.errors import RequestError
from manylora.spec.options import ServerOptions
from manylora.spec.sampling import Sampling

MAX_ID_CHARS = 256
_COMPLETION_TOKENS = 16
_SHARED = [name for name in Sampling.__struct_fields__ if name in OpenAIBody.__struct_fields__]


class OpenAICall(msgspec.Struct, frozen=True):
    body: OpenAIBody
    queries: list[Query]
    id: str  # the reply's
    ids: list[str]  # by which it can be aborted: one, or one for each prompt


def read_call(
    fields: dict[str, Any], kind: type[OpenAIBody], frontend: Frontend, options: ServerOptions
) -> OpenAICall:
    refuse(fields, UNSUPPORTED)
    body = convert(fields, kind)
    if body.return_tokens_as_token_ids is None:
        body.return_tokens_as_token_ids = options.tokens_as_ids
    if options.always_usage:
        body.stream_options.include_usage = body.stream_options.continuous_usage_stats = True
    prompts: list[str | list[int] | Chat]
    if isinstance(body, ChatBody):
        prompts, length, own = [_chat(body)], None, _chat_options(body)
    else:
        assert isinstance(body, CompletionBody)
        prompts, length, own = [*_prompts(body)], _COMPLETION_TOKENS, _completion_options(body)
    check_prompt_count(len(prompts), frontend.quotas)
    given = {name: value for name, value in (_options(body) | own).items() if value is not None}
    defaults = (frontend.base.sampling if options.model_sampling else {}) | options.default_sampling
    sampling = Sampling(**{"max_tokens": length, **defaults, **given})
    if body.best_of not in (None, 1, sampling.n):
        raise RequestError("best_of is not supported; use n, and choose among them.", "best_of")
    per_prompt = [
        for_each(getattr(body, name), len(prompts), name)
        for name in ("lora_path", "cache_salt", "extra_key")
    ]
    queries = [
        Query(
            prompt,
            sampling,
            _adapter(body, lora_path, frontend),
            joint_salt(salt, extra_key),
            body.add_special_tokens,
            priority=body.priority,
            truncate=body.truncate_prompt_tokens,
            truncate_side=body.truncation_side,
        )
        for prompt, lora_path, salt, extra_key in zip(prompts, *per_prompt, strict=True)
    ]
    return OpenAICall(body, queries, *_ids(body, len(queries)))


def _ids(body: OpenAIBody, prompts: int) -> tuple[str, list[str]]:
    """SGLang's reply repeats `rid` as it is, and vLLM's has `request_id` behind its prefix."""
    prefix = "chatcmpl" if isinstance(body, ChatBody) else "cmpl"
    made = f"{prefix}-{body.request_id or uuid.uuid4().hex}"
    param, given = ("rid", body.rid) if body.rid else ("request_id", body.request_id or made)
    ids = [given] if isinstance(given, str) else given
    if len(ids) not in (1, prompts):
        raise RequestError(f"rid has {len(ids)} entries, but there are {prompts} prompts.", param)
    for each in ids:
        check_unicode(each, param)
        if len(each) > MAX_ID_CHARS:
            raise RequestError(f"{param} has more than {MAX_ID_CHARS} characters.", param)
    return ids[0] if body.rid else made, ids


def _adapter(
    body: OpenAIBody, lora_path: str | None, frontend: Frontend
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


def _options(body: OpenAIBody) -> dict[str, Any]:
    """Fields of `Sampling`, here and below. None leaves one to its default."""
    options = {name: getattr(body, name) for name in _SHARED} | read_constraint(body)
    if body.ignore_eos_token:
        options["ignore_eos"] = True
    if body.no_stop_trim:
        options["include_stop_str_in_output"] = True
    return options | {"stop": () if body.stop == "" else body.stop}


def _completion_options(body: CompletionBody) -> dict[str, Any]:
    if not body.echo or body.logprobs is None:
        return {"logprobs": body.logprobs}
    both = max(body.logprobs, body.prompt_logprobs or 0)
    return {"logprobs": body.logprobs, "prompt_logprobs": both}


def _chat_options(body: ChatBody) -> dict[str, Any]:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    newer = body.max_completion_tokens
    return {
        "max_tokens": body.max_tokens if newer is None else newer,
        "logprobs": body.top_logprobs if body.logprobs else None,
    }


def _chat(body: ChatBody) -> Chat:
    opens_turn, continues = body.add_generation_prompt, body.continue_final_message
    if opens_turn and continues:
        raise RequestError(
            "add_generation_prompt and continue_final_message cannot both be true.",
            "continue_final_message",
        )
    choice, variables = body.tool_choice, body.chat_template_kwargs
    if choice not in ("none", "auto") and not body.tools:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if effort := body.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    names = [choice.function.name] if isinstance(choice, NamedTool) else None
    return Chat(
        body.messages,
        not continues if opens_turn is None else opens_turn,
        continues,
        variables,
        body.tools,
        tool_choice="required" if isinstance(choice, NamedTool) else choice,
        callable_tools=names,
        parallel_tool_calls=body.parallel_tool_calls and not names,
        separate_reasoning=body.separate_reasoning,
    )


def _prompts(body: CompletionBody) -> list[str | list[int]]:
    given: Any = body.prompt
    kinds = {int} if isinstance(given, str) else set(map(type, given))
    if int in kinds and len(kinds) > 1:
        raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
    return [given] if kinds <= {int} else given
