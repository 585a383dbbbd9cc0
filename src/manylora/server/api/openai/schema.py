"""The fields that completions and chat requests may have, as structs.

They are OpenAI's, with what vLLM, SGLang and LoRAX add on the same routes. `api.fields` says what
happens to a field that is not declared here.
"""

from typing import Any, Literal, TypedDict

import msgspec

JsonSchema = dict[str, Any] | str | None  # a string holds the schema as JSON


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(msgspec.Struct):
    """`response_format.json_schema`. Its name and description have no effect."""

    schema: JsonSchema = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: JsonSchema = None  # where LoRAX has it
    structures: list[dict[str, Any]] | None = None  # for the type `structural_tag`
    triggers: list[str] | None = None  # for the type `structural_tag`


class StructuredOutputs(msgspec.Struct, frozen=True):
    """vLLM's object of constraints, of which a request sets one."""

    json: JsonSchema = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None


class FunctionName(TypedDict):
    """Not a struct, so that `api.fields` lets a client repeat the function's `parameters` here."""

    name: str


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


class ToolChoice(msgspec.Struct):
    """`tool_choice` as an object. It has the field that its `type` names.

    The type "custom" is declared only so that `chat.py` can refuse it with a message of its own.
    """

    type: Literal["function", "allowed_tools", "custom"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class AdapterChoice(msgspec.Struct, kw_only=True):
    """The fields that select an adapter, on OpenAI's routes and on the tokenizer's."""

    model: str = ""
    adapter_id: str = ""  # LoRAX's
    lora_path: str | list[str | None] | None = None  # SGLang's; a list has one for each prompt
    adapters: dict[str, Any] = {}  # names to apply at once, with weights that `read_mix` checks


class OpenAIBody(AdapterChoice, kw_only=True):
    """What both routes take. None means that the model's or the route's default applies."""

    # Sampling.
    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    do_sample: bool | None = None  # LoRAX's; false is greedy, without temperature, top-k or top-p
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    seed: int | None = None
    # Where the answer ends.
    max_tokens: int | None = None
    max_completion_tokens: int | None = None  # wins over `max_tokens`
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool = False  # SGLang's name for `include_stop_str_in_output`
    ignore_eos: bool | None = None
    ignore_eos_token: bool = False  # LoRAX's name for `ignore_eos`
    # Constraints, of which a request has one at most.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonSchema = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: JsonSchema = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    # How the prompt is tokenized, cut and cached.
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None  # SGLang's; it is joined to `cache_salt`
    # The request's place in the queue, and its id.
    priority: int = 0  # it has an effect only if the server has --priority
    rid: str | list[str] | None = None
    request_id: str | None = None
    # What the reply holds.
    echo: bool = False
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    logprobs_mode: str | None = None
    return_sampling_mask: bool | None = None
    return_routed_experts: bool | None = None  # None: as --return-routed-experts says
    routed_experts_prompt_start: int | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False  # SGLang's; it turns on `return_token_ids`
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None  # the number of alternatives at each position
    # No effect, here or on any other server: they are variables of the chat template, which a text
    # does not pass through. Clients send the same extra fields to both routes.
    chat_template_kwargs: Any = None
    reasoning_effort: Any = None


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[dict[str, Any]]
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] = []  # OpenAI's deprecated form of `tools`
    function_call: Literal["none", "auto"] | FunctionName = "auto"  # and of `tool_choice`
    reasoning_effort: str | None = None
    separate_reasoning: bool = True  # if false, the reasoning and its tags stay in `content`
    include_reasoning: bool = True  # if false, separated reasoning is left out of the reply
