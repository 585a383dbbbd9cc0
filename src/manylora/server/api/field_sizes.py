"""Limits on the lists and maps in a request, checked before anything converts or walks them.

A body has space for millions of entries, and the event loop that would walk them also sends every
other client's tokens.
"""

from typing import Any

from manylora.frontend.frontend import Frontend
from manylora.frontend.query import MAX_MESSAGES, MAX_TOOLS
from manylora.spec.errors import RequestError
from manylora.spec.messages import MAX_MIX
from manylora.spec.sampling import MAX_ALLOWED_IDS, MAX_BAD_WORDS, MAX_LISTED_IDS

MAX_PROMPT_IDS = 2**20  # in one list of token ids, unless the context holds more
MAX_TEMPLATE_VARIABLES = 1024

#: Fields that hold one list of token ids, or else one entry for each prompt.
_IDS_OR_BATCH = ("prompt", "text", "input_ids", "token_ids", "tokens", "token_ids_logprob")
#: Fields that hold one value for all prompts, or else a list with one for each prompt.
_PER_PROMPT = (
    *("lora_path", "cache_salt", "extra_key", "rid", "priority", "sampling_params"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num"),
)
#: The most entries that a field may have: a number, or the name of the field of `Quotas` with it.
_LIMITS: dict[str, int | str] = {
    **dict.fromkeys(_PER_PROMPT, "max_prompts"),
    **dict.fromkeys(("logit_bias", "stop_token_ids", "logprob_token_ids"), MAX_LISTED_IDS),
    **dict.fromkeys(("tools", "functions", "structures", "triggers"), MAX_TOOLS),
    **dict.fromkeys(("adapters", "ids", "weights"), MAX_MIX),
    **dict.fromkeys(("choice", "guided_choice"), "max_schema_size"),
    "allowed_token_ids": MAX_ALLOWED_IDS,
    "bad_words": MAX_BAD_WORDS,
    "stop": "max_stops",
    "messages": MAX_MESSAGES,
    "chat_template_kwargs": MAX_TEMPLATE_VARIABLES,
}


def check_size(name: str, value: Any, path: str, frontend: Frontend) -> None:
    """Refuse a field with too many entries. `path` is its name with the objects around it."""
    if not isinstance(value, list | dict) or not value:
        return
    if name in _IDS_OR_BATCH and isinstance(value, list):
        _check_ids_or_batch(value, path, frontend)
    elif name == "image_data":  # one prompt's images, or one entry for each prompt
        quotas = frontend.quotas
        larger = "max_images" if quotas.max_images > quotas.max_prompts else "max_prompts"
        _check_count(len(value), larger, path, frontend)
    elif name in _LIMITS:
        _check_count(len(value), _LIMITS[name], path, frontend)


def _check_ids_or_batch(value: list[Any], path: str, frontend: Frontend) -> None:
    max_ids = max(MAX_PROMPT_IDS, frontend.engine.info.max_model_len)
    if isinstance(value[0], int | float):
        _check_count(len(value), max_ids, path, frontend)
        return
    _check_count(len(value), "max_prompts", path, frontend)
    for index, entry in enumerate(value):
        if isinstance(entry, list):
            _check_count(len(entry), max_ids, f"{path}[{index}]", frontend)


def _check_count(count: int, limit: int | str, path: str, frontend: Frontend) -> None:
    flag = ""
    if isinstance(limit, str):
        flag = f" (--{limit.replace('_', '-')})"
        limit = int(getattr(frontend.quotas, limit))
    if count > limit:
        raise RequestError(f"{path} has {count} entries; the limit is {limit}{flag}.", path)
