"""The fields of completions and chat requests. Others are ignored, as OpenAI's clients expect."""

from typing import Any, Literal

import msgspec

Schema = dict[str, Any] | str | None
#: Fields of other servers that would change the answer, with the values at which they do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "guided_whitespace_pattern": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "documents": ([],),
    "audio": (),
    "modalities": (["text"],),
    "chat_template": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "prompt_embeds": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "stop_regex": ([], ""),
    "custom_logit_processor": (),
    "logits_processors": ([],),
    "merged_adapters": (),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: Schema = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: Schema = None  # where LoRAX has it
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class StructuredOutputs(msgspec.Struct, frozen=True):
    json: Schema = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None  # these three are refused
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class Function(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct):
    function: Function


class OpenAIBody(msgspec.Struct, kw_only=True):
    """What both routes take. None means that the model's or the route's default applies."""

    model: str = ""
    lora_path: str | list[str | None] | None = None
    adapters: dict[str, Any] = {}  # a mix, whose weights `read_mix` checks
    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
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
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool = False
    ignore_eos: bool | None = None
    ignore_eos_token: bool = False
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: int = 0
    rid: str | list[str] | None = None
    request_id: str | None = None
    add_special_tokens: bool | None = None
    echo: bool = False
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    include_reasoning: bool = True
