"""Turns the body of vLLM's `/inference/v1/generate` into a `Query`.

That route takes token ids and returns token ids, so a trainer learns from the very tokens that were
sampled. A `Query` is one prompt with its sampling parameters and its adapter.
"""

import uuid
from typing import Annotated, Any, Literal

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Query, check_unicode
from manylora.server.api.field_table import GENERATION_FIELDS, TOKEN_ROUTE_FIELDS
from manylora.server.api.fields import read_struct
from manylora.server.api.openai.constraints import one_constraint, structured_constraints
from manylora.server.api.openai.request import MAX_ID_CHARS, select_adapter
from manylora.server.api.openai.schema import AdapterChoice, StreamOptions, StructuredOutputs
from manylora.spec.options import ServerOptions
from manylora.spec.sampling import Sampling

_FIELDS = GENERATION_FIELDS | TOKEN_ROUTE_FIELDS


class VllmSamplingParams(msgspec.Struct, kw_only=True):
    """`sampling_params`, with vLLM's defaults. Most fields are `Sampling`'s."""

    max_tokens: int | None = None  # None: the server's default, or the rest of the context
    min_tokens: int = 0
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] = []
    bad_words: list[str] = []
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] = []
    logprobs_mode: str | None = None
    return_sampling_mask: bool | None = None  # None: as --return-sampling-mask says
    return_routed_experts: bool | None = None  # None: as --return-routed-experts says
    routed_experts_prompt_start: int = 0
    # `Sampling` lacks the rest.
    structured_outputs: StructuredOutputs = StructuredOutputs()
    return_token_ids: Any = None  # no effect: prime-rl sends it, and the reply always has them


class TokensBody(AdapterChoice, kw_only=True):
    token_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    sampling_params: VllmSamplingParams
    lora_path: str | None = None  # as on OpenAI's routes, but there is only one prompt
    output_mode: Literal["tokens", "text"] = "tokens"  # "text" adds the answer's text
    return_token_ids: bool = False  # those of the prompt
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    cache_salt: str | None = None
    priority: int = 0
    request_id: Annotated[str, msgspec.Meta(max_length=MAX_ID_CHARS)] = ""


def read_call(
    fields: dict[str, Any], frontend: Frontend, options: ServerOptions
) -> tuple[TokensBody, Query]:
    """The checked body, which has a `request_id` by now, and the query that it asks for."""
    body = read_struct(fields, TokensBody, frontend, _FIELDS)
    check_unicode(body.request_id, "request_id")
    body.request_id = body.request_id or uuid.uuid4().hex
    if options.always_usage:
        body.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
    query = Query(
        body.token_ids,
        _sampling(body.sampling_params, frontend, options),
        adapter=select_adapter(body, body.lora_path, frontend),
        cache_salt=body.cache_salt,
        priority=body.priority,
    )
    return body, query


def _sampling(params: VllmSamplingParams, frontend: Frontend, options: ServerOptions) -> Sampling:
    """The request's sampling, with the server's defaults for three fields that it may leave out.

    As in vLLM, only `max_tokens` is taken from `--default-sampling` or the model's own defaults.
    `return_routed_experts` and `return_sampling_mask` follow the flags of those names. The mask's
    flag skips a request that has no mask: one that is greedy, or has no top-k, top-p or min-p.
    """
    arguments = {
        name: value
        for name, value in msgspec.structs.asdict(params).items()
        if name in Sampling.__struct_fields__ and value is not None
    }
    arguments.setdefault("return_routed_experts", frontend.settings.return_routed_experts)
    if params.max_tokens is None:
        of_model = frontend.base.sampling if options.model_sampling else {}
        arguments["max_tokens"] = (of_model | options.default_sampling).get("max_tokens")
    arguments |= one_constraint(structured_constraints(params.structured_outputs))
    sampling = Sampling(**arguments)
    mask_by_default = options.return_sampling_mask and params.return_sampling_mask is None
    if mask_by_default and sampling.has_sampling_mask:
        return msgspec.structs.replace(sampling, return_sampling_mask=True)
    return sampling
