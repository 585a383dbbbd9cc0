"""Turns the body of a LoRAX request into a `Query`: a prompt with its sampling parameters."""

import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from manylora.adapters.merging import Election, Strategy
from manylora.frontend.frontend import Frontend
from manylora.frontend.query import MAX_WEIGHT, Query
from manylora.server.api.fields import read_struct
from manylora.server.model_names import one_model_name
from manylora.spec.errors import RequestError
from manylora.spec.messages import MAX_MIX
from manylora.spec.sampling import Sampling

_Positive = Annotated[int, Meta(ge=1)]
_SEED_BITS = 53  # of a random seed, so that JavaScript reads it exactly


class MergedAdapters(msgspec.Struct):
    """`parameters.merged_adapters`: adapters whose A and B matrices are merged into one's."""

    ids: Annotated[list[str], Meta(min_length=1, max_length=MAX_MIX)]
    weights: list[Annotated[float, Meta(ge=-MAX_WEIGHT, le=MAX_WEIGHT)]]
    merge_strategy: Strategy | None = None
    density: Annotated[float, Meta(ge=0, le=1)] | None = None
    majority_sign_method: Election | None = None


class LoraxResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class Parameters(msgspec.Struct, kw_only=True):
    adapter_id: str = ""
    adapter_source: Literal["hub", "local", "s3", "pbase"] | None = None
    merged_adapters: MergedAdapters | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: _Positive | None = None
    top_p: float = 1.0
    seed: Annotated[int, Meta(ge=0)] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_new_tokens: _Positive | None = None
    stop: list[str] = []
    ignore_eos_token: bool = False
    return_full_text: bool = False
    truncate: _Positive | None = None
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: _Positive | None = None
    response_format: LoraxResponseFormat | None = None
    best_of: _Positive = 1

    @property
    def sampled(self) -> bool:
        """LoRAX is greedy unless a parameter asks for sampling, and always at temperature 0."""
        if self.temperature == 0:
            return False
        return self.do_sample or self.temperature != 1 or self.top_k is not None or self.top_p < 1


class LoraxBody(msgspec.Struct):
    inputs: Annotated[str, Meta(min_length=1)]
    parameters: Parameters = msgspec.field(default_factory=Parameters)
    stream: bool = False  # on `/` only
    add_special_tokens: bool = True
    model: str = ""  # as on OpenAI's routes
    adapter_id: str = ""  # as on OpenAI's routes


def read_body(fields: dict[str, Any], frontend: Frontend) -> LoraxBody:
    """The body, with the adapter in `parameters.adapter_id` whichever field named it."""
    body = read_struct(fields, LoraxBody, frontend)
    parameters = body.parameters
    outer_name = one_model_name(body.model, body.adapter_id, frontend.names)
    if parameters.merged_adapters and outer_name in frontend.names:
        return body  # a merge applies to the base model, so naming that is no conflict
    parameters.adapter_id = one_model_name(outer_name, parameters.adapter_id, frontend.names)
    return body


def make_query(body: LoraxBody, stream: bool) -> Query:
    """The query, still without its adapter.

    That way every parameter is checked before an adapter is fetched or merged. `stream` comes from
    the route, since only `/` goes by `body.stream`.
    """
    parameters = body.parameters
    _check_combinations(parameters, stream)

    seed = None
    if parameters.sampled:
        # A reply names its seed, so that the answer can be had again.
        seed = secrets.randbits(_SEED_BITS) if parameters.seed is None else parameters.seed
    lists_tokens = stream or parameters.details or parameters.decoder_input_details
    needs_logprobs = lists_tokens or parameters.best_of > 1
    alternatives = parameters.return_k_alternatives or 0
    sampling = Sampling(
        max_tokens=parameters.max_new_tokens,
        n=parameters.best_of,
        temperature=parameters.temperature if parameters.sampled else 0,
        top_k=parameters.top_k or 0,
        top_p=parameters.top_p,
        presence_penalty=parameters.presence_penalty,
        frequency_penalty=parameters.frequency_penalty,
        repetition_penalty=parameters.repetition_penalty,
        seed=seed,
        stop=parameters.stop,
        ignore_eos=parameters.ignore_eos_token,
        # LoRAX leaves the stop sequence in the text.
        include_stop_str_in_output=True,
        logprobs=alternatives if needs_logprobs else None,
        prompt_logprobs=0 if parameters.decoder_input_details else None,
        json_schema=_json_schema(parameters.response_format),
    )
    return Query(
        body.inputs,
        sampling,
        add_special_tokens=body.add_special_tokens,
        truncate=parameters.truncate,
        must_fit=True,  # a `max_new_tokens` that overruns the context is refused, not shortened
    )


def _json_schema(form: LoraxResponseFormat | None) -> dict[str, Any] | None:
    if form is None or form.type == "text":
        return None
    return {"type": "object"} if form.schema is None else form.schema


def _check_combinations(parameters: Parameters, stream: bool) -> None:
    merge = parameters.merged_adapters
    if merge and parameters.adapter_id:
        raise RequestError("give adapter_id or merged_adapters, not both.")
    if merge and len(merge.ids) != len(merge.weights):
        raise RequestError("merged_adapters needs as many weights as ids.")
    if parameters.best_of > 1 and (stream or not parameters.sampled):
        raise RequestError("best_of above 1 needs sampling, and cannot be streamed.")
    if stream and parameters.decoder_input_details:
        raise RequestError("decoder_input_details cannot be streamed.")
