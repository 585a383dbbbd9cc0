"""Turns the body of SGLang's `/generate` into a `Query` for each prompt, with sampling and adapter.

A *batch* is a request whose `text` or `input_ids` is a list of prompts. Most other fields then hold
one value for all prompts, or a list with one value for each.
"""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import Query, for_each
from manylora.frontend.text.chat_messages import Visual
from manylora.server.api.fields import read_struct
from manylora.server.model_names import one_model_name, resolve
from manylora.spec.errors import RequestError
from manylora.spec.sampling import Sampling

MAX_BATCH_ENTRIES = 2**21  # of the lists and maps that steer sampling, summed over the prompts

_RequestId = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_Position = Annotated[int, msgspec.Meta(ge=-1)]


class SamplingParams(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """`sampling_params`. The attributes are named as in `Sampling`, and the JSON as in SGLang."""

    # Null is the rest of the context.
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
    # `Sampling` lacks the rest.
    structural_tag: str | None = None  # a grammar too
    stream_interval: Any = None  # no effect
    spaces_between_special_tokens: Any = None  # no effect


class SGLangBody(msgspec.Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] = msgspec.field(
        default_factory=SamplingParams
    )
    lora_path: str | list[str | None] | None = None  # an adapter's name
    model: str = ""  # as on OpenAI's routes
    adapter_id: str = ""  # as on OpenAI's routes
    image_data: str | list[str | list[str] | None] | None = None
    modalities: Any = None  # no effect: it describes `image_data`, which holds only pictures here
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: _Position | list[_Position] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] = []
    return_text_in_logprobs: bool = False
    logprobs_mode: str | None = None  # as on OpenAI's routes
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    return_prompt_token_ids: bool = False
    rid: _RequestId | list[_RequestId] | None = None
    priority: int | list[int] = 0
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None


class SGLangCall(msgspec.Struct, frozen=True):
    """A request that has been read and checked. The lists have one entry for each prompt."""

    body: SGLangBody
    is_list: bool  # whether the reply is a list, and not one object
    queries: list[Query]
    ids: list[str]
    starts: list[int]  # the first prompt position whose logprob is reported, or -1


def read_call(fields: dict[str, Any], frontend: Frontend) -> SGLangCall:
    body = read_struct(fields, SGLangBody, frontend)
    prompts, is_batch = _prompts(body)
    count = len(prompts)

    def per_prompt(name: str) -> Sequence[Any]:
        return for_each(getattr(body, name), count, name)

    params = per_prompt("sampling_params")
    wants_logprobs = per_prompt("return_logprob")
    top_counts = per_prompt("top_logprobs_num")
    starts = [
        start if wanted else -1
        for start, wanted in zip(per_prompt("logprob_start_len"), wants_logprobs, strict=True)
    ]
    logprob_ids = _logprob_ids(body, count)
    _check_batch_entries(params, logprob_ids)

    model = one_model_name(body.model, body.adapter_id, frontend.names)
    lora_paths = per_prompt("lora_path")
    salts = per_prompt("cache_salt")
    extra_keys = per_prompt("extra_key")
    priorities = per_prompt("priority")
    images = _images(body, count, is_batch, frontend.quotas.max_images)
    queries = [
        Query(
            prompt,
            _sampling(body, params[i], wants_logprobs[i], top_counts[i], starts[i], logprob_ids[i]),
            adapter=resolve(model, lora_paths[i], frontend.names, frontend.adapters),
            cache_salt=salts[i],
            extra_key=extra_keys[i],
            priority=priorities[i],
            must_fit=True,  # as in SGLang, an answer that could overrun the context is refused
            visuals=images[i],
        )
        for i, prompt in enumerate(prompts)
    ]

    if is_batch and isinstance(body.rid, str):
        ids = [f"{body.rid}_{i}" for i in range(count)]
    else:
        ids = [rid or uuid.uuid4().hex for rid in per_prompt("rid")]
    is_list = is_batch or queries[0].sampling.n > 1
    return SGLangCall(body, is_list, queries, ids, starts)


def _prompts(body: SGLangBody) -> tuple[list[str | list[int]], bool]:
    """The prompts, and whether they came as a batch."""
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("give either text or input_ids.", "text")
    given: Any = body.input_ids if body.text is None else body.text
    if isinstance(given, str):
        return [given], False
    if not given:
        raise RequestError("there is no prompt: the list is empty.", "text")
    entry_types = set(map(type, given))
    if len(entry_types) > 1:
        raise RequestError("input_ids mixes token ids with whole prompts.", "input_ids")
    if entry_types == {int}:
        return [given], False
    return given, True


def _logprob_ids(body: SGLangBody, count: int) -> list[Any]:
    """For each prompt, the token ids whose logprobs are reported at every position."""
    given: Any = body.token_ids_logprob
    if set(map(type, given)) <= {int}:
        return [given] * count
    return [[] if ids is None else ids for ids in for_each(given, count, "token_ids_logprob")]


def _check_batch_entries(params: Sequence[SamplingParams], logprob_ids: list[Any]) -> None:
    """Refuse a batch whose lists, summed over its prompts, would take too long to check.

    Each prompt's `Sampling` checks its lists anew, even if all prompts share them.
    """
    total = sum(len(ids) for ids in logprob_ids if isinstance(ids, list))
    for each in params:
        total += len(each.logit_bias) + len(each.stop_token_ids) + len(each.choice or ())
    if total > MAX_BATCH_ENTRIES:
        raise RequestError(
            f"logit_bias, stop_token_ids, choice and token_ids_logprob have {total} entries over "
            f"all prompts; the limit is {MAX_BATCH_ENTRIES}.",
            "sampling_params",
        )


def _images(body: SGLangBody, count: int, is_batch: bool, max_images: int) -> list[list[Visual]]:
    """Each prompt's images. In a batch, an entry of `image_data` is for one prompt."""
    image_data: Any = body.image_data or None
    entries = for_each(image_data, count, "image_data") if is_batch else [image_data]
    sources_by_prompt = [
        [entry] if isinstance(entry, str) else [*filter(None, entry or ())] for entry in entries
    ]
    total = sum(map(len, sources_by_prompt))
    if total > max_images:
        raise RequestError(
            f"image_data has more than {max_images} images (--max-images).", "image_data"
        )
    if total and body.text is None:
        raise RequestError("image_data needs text, not input_ids.", "image_data")
    return [
        [Visual(f"image_data[{index}]", [_as_url(source)]) for index, source in enumerate(sources)]
        for sources in sources_by_prompt
    ]


def _as_url(source: Any) -> Any:
    """Make a data URL of bare base64, which has neither a URL's colon nor a file name's dot."""
    is_bare = isinstance(source, str) and ":" not in source[:8] and "." not in source[:256]
    return f"data:;base64,{source}" if is_bare else source


def _sampling(
    body: SGLangBody,
    params: SamplingParams,
    wants_logprobs: bool,
    top_count: int,
    start: int,
    logprob_ids: list[int],
) -> Sampling:
    """One prompt's sampling. `start` is its entry in `SGLangCall.starts`."""
    # SGLang's clients send an empty string for a stop string or a constraint that is not set.
    arguments = {
        name: value
        for name, value in msgspec.structs.asdict(params).items()
        if name in Sampling.__struct_fields__ and value != ""
    }
    if params.structural_tag:
        if params.grammar:
            raise RequestError("give ebnf or structural_tag, not both.", "structural_tag")
        arguments["grammar"] = params.structural_tag
    logprobs = top_count if wants_logprobs else None
    logprobs_mode = body.logprobs_mode
    if body.return_sampling_mask:  # SGLang's mask comes with each token's logprob under that mask
        if logprobs_mode == "raw_logprobs":
            raise RequestError(
                "return_sampling_mask gives processed_logprobs on this route; leave out "
                "logprobs_mode.",
                "logprobs_mode",
            )
        logprobs = logprobs or 0
        logprobs_mode = logprobs_mode or "processed_logprobs"
    return Sampling(
        **arguments,
        penalize_prompt=False,  # SGLang's `repetition_penalty` counts only the answer
        logprobs=logprobs,
        logprobs_mode=logprobs_mode,
        return_sampling_mask=body.return_sampling_mask,
        return_routed_experts=body.return_routed_experts,
        routed_experts_prompt_start=body.routed_experts_start_len,
        prompt_logprobs=top_count if start >= 0 else None,
        logprob_token_ids=logprob_ids if wants_logprobs else (),
    )
