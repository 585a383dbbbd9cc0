"""Requests that are answered with vectors instead of tokens, and the adapters that ask for them.

To *pool* is to reduce a prompt's final hidden states to one vector. An adapter's *task head* is
what takes the LM head's place: a way to pool, perhaps a linear layer, and an activation. The engine
pools and multiplies by the layer's matrix, which lies in the adapter's pages. The front, which is
the process with the tokenizer, does the rest.
"""

from typing import Literal

import msgspec

#: What a task head is for, in vLLM's words. They are PEFT's FEATURE_EXTRACTION, SEQ_CLS, TOKEN_CLS.
Kind = Literal["embed", "classify", "token_classify"]
#: The names are sentence-transformers'. "cls" is the first token.
PoolingMode = Literal["lasttoken", "cls", "mean", "mean_sqrt_len_tokens", "weightedmean", "max"]
Activation = Literal["identity", "softmax", "sigmoid", "tanh", "relu"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
NO_PAD_TOKEN = -1


class Pooling(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a request asks the engine for: the positions from `start` up to `end`, reduced.

    The last token's state is the mean over one position. With "none", each position gives a vector.
    The positions before `start` may come from the prefix cache, which holds no hidden states.
    """

    start: int
    end: int
    reduction: Literal["mean", "mean_sqrt_len_tokens", "weightedmean", "max", "none"] = "mean"


class TaskHead(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All of a task head but its matrix. `TaskHead()` is the last token's state, normalized.

    Its encoding goes into adapters' digests. So a field must keep its name, default and place.
    """

    kind: Kind = "embed"
    # From text to tokens.
    prompts: dict[str, str] = {}  # texts that go before an input, by name
    default_prompt: str | None = None  # one of those names
    as_chat: bool = False  # whether a text becomes a message, and goes through the chat template
    max_tokens: int | None = None  # the longest input that it is meant for
    # From hidden states to one vector.
    pooling: PoolingMode = "lasttoken"
    pools_prompt: bool = True  # whether the tokens of one of the `prompts` count
    #: A classifier reads the last token that is not this one. None: the base model's config says.
    pad_token: int | None = None
    # From that vector to the result.
    outputs: int = 0  # of the linear layer, or 0 without one
    bias: bytes = b""  # float32 [outputs], or empty
    activation: Activation = "identity"
    normalize: bool = True  # to a length of 1, for an embedding
    dimensions: int | None = None  # how many of an embedding's values are kept in the end
    labels: tuple[str, ...] = ()  # a classifier's, one for each output
    similarity: Similarity = "cosine"  # how two embeddings are scored
    #: Whether sentence-transformers' files describe it. An embedding adapter without them is used
    #: as the base model is.
    from_files: bool = False
