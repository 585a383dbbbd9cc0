"""A LoRAX body, to the frontend's query."""

import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from manylora.adapters.merging import Election, Strategy
from manylora.frontend.query import MAX_WEIGHT, Query
from manylora.server.bodies import convert, refuse
from manylora.spec.errors import RequestError
from manylora.spec.messages import MAX_MIX
from manylora.spec.sampling import Sampling

#: Parameters that would change the answer, with the values at which they do not.
_UNSUPPORTED = {"typical_p": (1,), "watermark": (False,), "adapters": ({},)}
_Positive = Annotated[int, Meta(ge=1)]


class Merge(msgspec.Struct):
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
    merged_adapters: Merge | None = None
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
        asked = self.do_sample or self.temperature != 1 or self.top_k or self.top_p < 1
        return bool(asked and self.temperature)


class LoraxBody(msgspec.Struct):
    inputs: Annotated[str, Meta(min_length=1)]
    parameters: Parameters = msgspec.field(default_factory=Parameters)
    stream: bool = False  # on `/` only
    add_special_tokens: bool = True


def read_body(fields: dict[str, Any]) -> LoraxBody:
    if isinstance(given := fields.get("parameters"), dict):
        given = {name: value for name, value in given.items() if value is not None}
        refuse(given, _UNSUPPORTED)
        fields = fields | {"parameters": given}
    return convert(fields, LoraxBody)


def make_query(body: LoraxBody, stream: bool) -> Query:
    """For the base model. Every parameter is checked before an adapter is fetched or merged."""
    given = body.parameters
    _check(given, stream)
    schema = None
    if (form := given.response_format) and form.type != "text":
        schema = {"type": "object"} if form.schema is None else form.schema
    # A reply names its seed, so that the answer can be had again.
    seed = secrets.randbits(53) if given.seed is None else given.seed
    scored = stream or given.details or given.decoder_input_details or given.best_of > 1
    sampling = Sampling(
        max_tokens=given.max_new_tokens,
        n=given.best_of,
        temperature=given.temperature if given.sampled else 0,
        top_k=given.top_k or 0,
        top_p=given.top_p,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repetition_penalty,
        seed=seed if given.sampled else None,
        stop=given.stop,
        ignore_eos=given.ignore_eos_token,
        include_stop_str_in_output=True,
        logprobs=(given.return_k_alternatives or 0) if scored else None,
        prompt_logprobs=0 if given.decoder_input_details else None,
        json_schema=schema,
    )
    special, keep = body.add_special_tokens, given.truncate
    return Query(body.inputs, sampling, add_special_tokens=special, truncate=keep, must_fit=True)


def _check(given: Parameters, stream: bool) -> None:
    if merge := given.merged_adapters:
        if given.adapter_id:
            raise RequestError("give adapter_id or merged_adapters, not both.")
        if len(merge.ids) != len(merge.weights):
            raise RequestError("merged_adapters needs as many weights as ids.")
    if given.best_of > 1 and (stream or not given.sampled):
        raise RequestError("best_of above 1 needs sampling, and cannot be streamed.")
    if stream and given.decoder_input_details:
        raise RequestError("decoder_input_details cannot be streamed.")
