"""The fields of requests for embeddings, classes and scores, as structs. They are vLLM's.

`api.fields` says what happens to a field that is not declared here. A *harmless* value is one at
which the answer is the same as without the field.
"""

from typing import Annotated, Any, Literal

import msgspec

from manylora.server.api.field_table import GENERATION_FIELDS, FieldTable
from manylora.server.api.openai.schema import AdapterChoice

Texts = str | list[str]

#: The fields that hold one input, or a list of them.
INPUT_FIELDS = ("input", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2")
#: The fields that change an answer on these routes, here or elsewhere, with their harmless values.
POOLING_FIELDS: FieldTable = {
    **GENERATION_FIELDS,
    **dict.fromkeys((*INPUT_FIELDS, "data", "query"), ()),
    **dict.fromkeys(("dimensions", "output_dimension", "prompt_name", "instruction"), ()),
    **dict.fromkeys(("stream", "top_n", "max_tokens_per_query", "max_tokens_per_doc"), (0,)),
    **dict.fromkeys(("add_generation_prompt", "raw_scores", "late_chunking"), (False,)),
    "padding": ("do_not_pad",),
    "encoding_format": ("float",),
    "embed_dtype": ("float32",),
}
#: Fields of older versions of vLLM and of other servers, each with the field to use in its place.
REPLACED_FIELDS = {
    **dict.fromkeys(("normalize", "softmax", "activation"), "use_activation"),
    "input_type": "prompt_name",
}


class PoolingBody(AdapterChoice, kw_only=True):
    """What all these routes take."""

    # False gives a classifier's logits, or an embedding that is not normalized.
    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    cache_salt: str | None = None
    priority: int = 0  # it has an effect only if the server has --priority
    request_id: str | None = None


class ClassifyBody(PoolingBody, kw_only=True):
    """It has either `input` or `messages`."""

    # A text, token ids or a conversation, or a list of those.
    input: str | list[str | int | dict[str, Any] | list[int | dict[str, Any]]] | None = None
    messages: list[dict[str, Any] | list[dict[str, Any]]] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    prompt_name: str | None = None  # one of the prompts of a sentence-transformers folder


class EmbeddingBody(ClassifyBody, kw_only=True):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    # The next two are for base64.
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


class AnyTaskBody(EmbeddingBody, kw_only=True):
    # None: what the adapter is for.
    task: Literal["embed", "token_embed", "classify", "token_classify"] | None = None


class ScoreBody(PoolingBody, kw_only=True):
    """It has one name of the first group, and one of the second."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None

    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: Texts
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0: all
    return_documents: bool = True
