"""The fields of completions and chat requests. Others are ignored, as OpenAI's clients expect."""

from typing import Any

import msgspec

#: Fields of other servers that would change the answer, with the values at which they do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "regex": (),
    "ebnf": (),
    "json_schema": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "structural_tag": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "documents": ([],),
    "reasoning_effort": (),
    "audio": (),
    "modalities": (["text"],),
    "chat_template": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logprob_token_ids": ([],),
    "stop_regex": ([], ""),
    "custom_logit_processor": (),
    "logits_processors": ([],),
    "merged_adapters": (),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    """What both routes take. None means that the model's or the route's default applies."""

    model: str = ""
    lora_path: str | list[str | None] | None = None
    adapters: dict[str, Any] = {}  # a mix, whose weights `read_mix` checks
    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    ignore_eos: bool = False
    ignore_eos_token: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    echo: bool = False
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None


class ChatBody(Body, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
