"""Every field with which some server selects an adapter or changes the answer.

The servers are OpenAI's, vLLM, SGLang, LoRAX and manylora itself. A route honours the fields that
its struct declares. `fields.read_struct` refuses any other field of these tables, unless it holds a
*harmless* value: one at which the answer is the same as without the field. Null is always harmless.
A field that is in no table, such as `metadata`, is let through.
"""

from typing import Any

#: A field's name, and its harmless values.
FieldTable = dict[str, tuple[Any, ...]]

_EMPTY: tuple[Any, ...] = (False, "", [], {})  # 0 equals False, so it is harmless too
_ONLY_NULL: tuple[Any, ...] = ()


def _rows(harmless: tuple[Any, ...], names: str) -> FieldTable:
    return dict.fromkeys(names.split(), harmless)


#: Fields that select an adapter, and so its tokenizer too. `adapter` is the argument of our
#: library, `adapter_name` that of PEFT, and `lora` the field of llama.cpp's server.
SELECTOR_FIELDS = _rows(
    _EMPTY,
    """
    model adapter_id lora_path lora_name lora_id lora_request adapters merged_adapters
    adapter adapter_name lora parameters extra_body
    """,  # the last two are objects that may hold any of the others
)

#: `SELECTOR_FIELDS`, and the fields that change which tokens a prompt becomes.
PROMPT_FIELDS: FieldTable = {
    **SELECTOR_FIELDS,
    # The prompt itself.
    **_rows(_EMPTY, "prompt messages text inputs input_ids suffix system instructions"),
    **_rows(_EMPTY, "prompt_embeds input_embeds positional_embed_overrides session_params"),
    "add_special_tokens": (True,),
    # The chat template and its variables.
    **_rows(_EMPTY, "chat_template chat_template_kwargs apply_chat_template documents task"),
    **_rows(_EMPTY, "continue_final_message tools functions reasoning_effort"),
    "reasoning": ({},),
    "thinking": _ONLY_NULL,
    **_rows(("none", "auto"), "tool_choice function_call"),
    "verbosity": ("medium",),
    # Media, and how they are resized.
    **_rows(_EMPTY, "image_data video_data audio_data use_audio_in_video doc_split_options"),
    **_rows(_EMPTY, "mm_processor_kwargs media_io_kwargs images_config video_config"),
    **_rows(_EMPTY, "min_dynamic_patch max_dynamic_patch"),
    **_rows(_EMPTY, "image_max_dynamic_patch video_max_dynamic_patch"),
}

#: `PROMPT_FIELDS`, and the fields that change what is generated or what the reply holds.
GENERATION_FIELDS: FieldTable = {
    **PROMPT_FIELDS,
    # Which part of the prompt is used, and how it is attended to and cached.
    **_rows(_EMPTY, "truncate truncate_prompt_tokens cache_salt extra_key decision_layout"),
    "bidir_prefix_len": (-1,),
    # Sampling.
    **_rows((1,), "n best_of beam_width temperature top_p typical_p repetition_penalty"),
    "top_k": (0, -1),
    **_rows(_ONLY_NULL, "seed sampling_seed"),
    **_rows(_EMPTY, "sampling_params do_sample min_p presence_penalty frequency_penalty"),
    **_rows(_EMPTY, "logit_bias allowed_token_ids bad_words use_beam_search watermarking"),
    **_rows(_EMPTY, "logits_processors custom_logit_processor custom_params vllm_xargs"),
    "watermark": (*_EMPTY, {"enabled": False}),
    # Where the answer ends.
    **_rows(_ONLY_NULL, "max_tokens max_completion_tokens max_new_tokens max_output_tokens"),
    **_rows(_EMPTY, "min_tokens min_new_tokens use_remaining_context ignore_eos ignore_eos_token"),
    **_rows(_EMPTY, "stop stop_sequences stop_token_ids stop_regex repetition_detection"),
    **_rows((-1,), "thinking_token_budget max_thinking_tokens"),
    # Constraints.
    "response_format": ({"type": "text"},),
    **_rows(_EMPTY, "structured_outputs json_schema regex choice grammar ebnf structural_tag"),
    **_rows(_EMPTY, "guided_json guided_regex guided_choice guided_grammar require_reasoning"),
    **_rows(_EMPTY, "guided_whitespace_pattern whitespace_pattern"),
    **_rows(_EMPTY, "disable_any_whitespace disable_additional_properties"),
    # OpenAI's services around the model. An empty `web_search_options` turns the search on.
    **_rows(_ONLY_NULL, "audio moderation web_search_options"),
    "modalities": ([], ["text"]),
    # The text of the reply.
    **_rows(_EMPTY, "echo return_full_text include_stop_str_in_output no_stop_trim"),
    "skip_special_tokens": (True,),
    # Log-probabilities.
    **_rows(_EMPTY, "logprobs top_logprobs logprob_token_ids return_tokens_as_token_ids"),
    **_rows(_EMPTY, "return_logprob top_logprobs_num token_ids_logprob token_ids_logprob_rows"),
    **_rows(_EMPTY, "details decoder_input_details return_k_alternatives top_n_tokens"),
    **_rows(_EMPTY, "multi_item_delimiter_indices token_indices_to_pool"),
    **_rows(_EMPTY, "return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs"),
    "prompt_logprobs": _ONLY_NULL,
    "sampling_logprobs_mode": ("selected",),
    "logprob_start_len": (-1,),
    "logprobs_mode": ("raw_logprobs",),
    # Other additions to the reply.
    **_rows(_EMPTY, "return_token_ids return_prompt_token_ids return_prompt_text"),
    **_rows(_EMPTY, "return_input_ids_in_sglext return_output_ids_in_sglext return_meta_info"),
    **_rows(_EMPTY, "return_sampling_mask return_flat_raw_sampling_mask return_entropy"),
    **_rows(_EMPTY, "return_hidden_states return_routed_experts return_indexer_topk"),
    **_rows(_EMPTY, "routed_experts_prompt_start routed_experts_start_len"),
    **_rows(_EMPTY, "return_weight_versions return_cached_tokens_details return_bytes"),
    **_rows(_EMPTY, "return_spec_tokens_details include_internal_content"),
}

#: More such fields, which vLLM has on `/inference/v1/generate` and in its `sampling_params`.
TOKEN_ROUTE_FIELDS: FieldTable = {
    **_rows(_EMPTY, "token_ids features content_parts encode_media_fragment"),
    **_rows(_EMPTY, "kv_transfer_params ec_transfer_params extra_args trace_decode_token_ids"),
    **_rows(_EMPTY, "prompt_logprob_token_ids prompt_logprob_start skip_reading_prefix_cache"),
    **_rows(_EMPTY, "return_prompt_features return_sample_support"),
    "output_mode": ("tokens",),
}

#: Fields of one chat message, and of the `image_url` in one of its parts. No route honours them.
MESSAGE_FIELDS = _rows(_EMPTY, "audio prefix tools")
IMAGE_FIELDS = _rows(_EMPTY, "min_dynamic_patch max_dynamic_patch max_long_side_pixel")

#: Names for the same thing. A struct that declares one name of a group takes the others too.
SYNONYMS = (
    ("adapter_id", "lora_name", "lora_path"),
    ("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"),
    ("min_tokens", "min_new_tokens"),
    ("seed", "sampling_seed"),
    ("stop", "stop_sequences"),
    ("ignore_eos", "ignore_eos_token"),
    ("include_stop_str_in_output", "no_stop_trim"),
    ("truncate_prompt_tokens", "truncate"),
    ("return_k_alternatives", "top_n_tokens"),
)

#: What the refusal of a field adds to "is not supported", where leaving it out would lose what the
#: client wants.
ADVICE = {
    **dict.fromkeys(
        ("adapter", "adapter_name", "lora", "lora_id", "lora_request"),
        "give a loaded adapter's name as the request's model",
    ),
    **dict.fromkeys(("reasoning", "thinking"), "a chat takes reasoning_effort"),
    "prefix": "set continue_final_message to continue the last message",
    "custom_logit_processor": "it is code, and no code from a request is run",
    "extra_body": "that is an argument of the openai client, so put its fields in the body itself",
    "logprobs_mode": "here the server's --logprobs-mode decides",
}
