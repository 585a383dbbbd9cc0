"""The body of SGLang's `/generate`, to the frontend's queries."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Query, Visual, for_each, joint_salt
from manylora.server.bodies import convert
from manylora.server.model_names import resolve
from manylora.server.serving import check_prompt_count
from manylora.spec.errors import RequestError
from manylora.spec.sampling import Sampling

#: Fields that would change the answer, and must be empty.
_UNSUPPORTED = (
    *("input_embeds", "audio_data", "video_data", "session_params"),
    *("return_hidden_states", "return_routed_experts", "adapters", "merged_adapters"),
)
_UNSUPPORTED_PARAMS = (
    *("stop_regex", "use_remaining_context"),
    *("beam_width", "custom_params", "watermark"),
)
_Id = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_Start = Annotated[int, msgspec.Meta(ge=-1)]


class SamplingParams(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The attributes are `Sampling`'s, and the names in JSON are SGLang's."""

    max_tokens: int | None = msgspec.field(default=128, name="max_new_tokens")
    min_tokens: int = msgspec.field(default=0, name="min_new_tokens")
    n: int = 1
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int | None = msgspec.field(default=None, name="sampling_seed")
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = msgspec.field(default=False, name="no_stop_trim")
    skip_special_tokens: bool = True
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = msgspec.field(default=None, name="ebnf")
    structural_tag: str | None = None  # a grammar too


class SGLangBody(msgspec.Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] = msgspec.field(
        default_factory=SamplingParams
    )
    lora_path: str | list[str | None] | None = None
    image_data: str | list[str | list[str] | None] | None = None
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: _Start | list[_Start] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] = []
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    rid: _Id | list[_Id] | None = None
    priority: int | list[int] = 0
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None


class SGLangCall(msgspec.Struct, frozen=True):
    """The lists have one entry for each prompt."""

    body: SGLangBody
    is_list: bool  # of the reply
    queries: list[Query]
    ids: list[str]
    starts: list[int]  # the first prompt position whose logprob is reported, or -1


def read_call(fields: dict[str, Any], frontend: Frontend) -> SGLangCall:
    if _is_set(fields.get("custom_logit_processor")):
        raise RequestError("custom_logit_processor is code, and no code from a request is run.")
    _refuse(fields, _UNSUPPORTED)
    given = fields.get("sampling_params", {})
    if isinstance(given, list):
        check_prompt_count(len(given), frontend.quotas)
    params = [*map(_plain, given)] if isinstance(given, list) else _plain(given)
    body = convert(fields | {"sampling_params": params}, SGLangBody)
    prompts, is_batch = _prompts(body)
    check_prompt_count(count := len(prompts), frontend.quotas)

    def each(name: str) -> Sequence[Any]:
        return for_each(getattr(body, name), count, name)

    asked = zip(each("return_logprob"), each("logprob_start_len"), strict=True)
    starts = [start if wanted else -1 for wanted, start in asked]
    logprobs = each("return_logprob"), each("top_logprobs_num"), starts, _listed(body, count)
    samplings = map(_sampling, each("sampling_params"), *logprobs)
    salts = map(joint_salt, each("cache_salt"), each("extra_key"))
    names = (resolve("", name, frontend.names, frontend.registry) for name in each("lora_path"))
    visuals = _visuals(body, count, is_batch, frontend.quotas.max_images)
    queries = [
        Query(prompt, sampling, name, salt, priority=priority, must_fit=True, visuals=seen)
        for prompt, sampling, name, salt, priority, seen in zip(
            prompts, samplings, names, salts, each("priority"), visuals, strict=True
        )
    ]
    ids = [given or uuid.uuid4().hex for given in each("rid")]
    if is_batch and isinstance(body.rid, str):
        ids = [f"{body.rid}_{i}" for i in range(count)]
    return SGLangCall(body, is_batch or queries[0].sampling.n > 1, queries, ids, starts)


def _is_set(value: Any) -> bool:
    return any(value) if isinstance(value, list) else bool(value)


def _refuse(fields: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if _is_set(fields.get(name)):
            raise RequestError(f"{name} is not supported on this route; leave it out.", name)


def _plain(params: Any) -> Any:
    """Without what is null or has no effect. A null length means the rest of the context."""
    if not isinstance(params, dict):
        return params
    _refuse(params, _UNSUPPORTED_PARAMS)
    idle = (*_UNSUPPORTED_PARAMS, "stream_interval", "spaces_between_special_tokens")
    return {
        name: value
        for name, value in params.items()
        if name not in idle and (value not in (None, "") or name == "max_new_tokens")
    }


def _prompts(body: SGLangBody) -> tuple[list[str | list[int]], bool]:
    """Also whether they came as a batch."""
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("give either text or input_ids.", "text")
    given: Any = body.input_ids if body.text is None else body.text
    if given == []:
        raise RequestError("there is no prompt: the list is empty.", "text")
    kinds = {int} if isinstance(given, str) else set(map(type, given))
    if len(kinds) > 1:
        raise RequestError("input_ids mixes token ids with whole prompts.", "input_ids")
    return ([given], False) if kinds == {int} else (given, True)


def _visuals(body: SGLangBody, count: int, is_batch: bool, most: int) -> list[list[Visual]]:
    """Each prompt's. In a batch an entry is for one prompt; an image is a URL or bare base64."""
    given: Any = body.image_data or None
    entries = for_each(given, count, "image_data") if is_batch else [given]
    lists = [
        [entry] if isinstance(entry, str) else [*filter(None, entry or ())] for entry in entries
    ]
    if (total := sum(map(len, lists))) > most:
        raise RequestError(f"image_data has more than {most} images (--max-images).", "image_data")
    if total and body.text is None:
        raise RequestError("image_data needs text, not input_ids.", "image_data")

    def visual(index: int, source: Any) -> Visual:
        bare = isinstance(source, str) and ":" not in source[:8] and "." not in source[:256]
        return Visual(f"image_data[{index}]", [f"data:;base64,{source}" if bare else source])

    return [[visual(*each) for each in enumerate(sources)] for sources in lists]


def _listed(body: SGLangBody, count: int) -> list[Any]:
    given: Any = body.token_ids_logprob
    if set(map(type, given)) <= {int}:
        return [given] * count
    return [[] if ids is None else ids for ids in for_each(given, count, "token_ids_logprob")]


def _sampling(
    params: SamplingParams, logprobs: bool, top: int, start: int, listed: list[int]
) -> Sampling:
    fields = msgspec.structs.asdict(params)
    if tag := fields.pop("structural_tag"):
        if params.grammar:
            raise RequestError("give ebnf or structural_tag, not both.", "structural_tag")
        fields["grammar"] = tag
    return Sampling(
        **fields,
        penalize_prompt=False,
        logprobs=top if logprobs else None,
        prompt_logprobs=top if start >= 0 else None,
        logprob_token_ids=listed if logprobs else (),
    )
