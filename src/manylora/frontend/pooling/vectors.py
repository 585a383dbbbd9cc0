"""Finishes the vectors that the engine has pooled: the bias, the activation and normalizing.

A *task head* describes a classifier or an embedding. The engine has applied its matrix already.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from manylora.frontend.choice import Choice
from manylora.frontend.pooling.tasks import is_by_token
from manylora.frontend.query import Query
from manylora.spec.errors import GenerationError, RequestError
from manylora.spec.messages import Output
from manylora.spec.pooling import Activation, Similarity, TaskHead

Floats = NDArray[np.float32]
_LEAST_NORM = 1e-12  # as in torch's normalize


class PooledChoice(Choice):
    """A sequence whose answer is vectors. It gets one output, and no token."""

    def __init__(
        self,
        index: int,
        query: Query,
        prompt: list[int],
        adapter_digest: str | None,
        head: TaskHead,
        hidden: int,
    ) -> None:
        """`hidden` is the model's hidden size."""
        super().__init__(index, query, prompt, None, adapter_digest)
        assert query.pooling is not None
        self.head = head
        self.by_token = is_by_token(query.pooling, head)
        self._options = query.pooling
        self._width = head.outputs or hidden
        self._pooled: bytes | None = None
        most = min(head.dimensions or self._width, self._width)
        if (self._options.dimensions or 0) > most:
            raise RequestError(
                f"dimensions is {self._options.dimensions}, but this embedding has {most}.",
                "dimensions",
            )

    @property
    def num_values(self) -> int:
        """How many numbers the engine will send. The server refuses a request with too many."""
        return self._width * (len(self.prompt) if self.by_token else 1)

    def add(self, output: Output) -> None:
        super().add(output)
        self._pooled = output.pooled

    def values(self) -> Floats:
        """The result: [width], or [tokens, width] if it is `by_token`."""
        assert self._pooled is not None
        head = self.head
        values = np.frombuffer(self._pooled, np.float32).reshape(-1, self._width)
        if head.bias:
            values = values + np.frombuffer(head.bias, np.float32)
        if head.kind == "embed":
            values = self._embedding(_activate(values, head.activation))
        elif self._options.use_activation is not False:
            values = _activate(values, head.activation)
        return values if self.by_token else values[0]

    def _embedding(self, values: Floats) -> Floats:
        """A request's `dimensions` are cut before normalizing, as in OpenAI's API.

        The head's, which are the `truncate_dim` of a sentence-transformers folder, are cut
        afterwards, as in that library.
        """
        options = self._options
        values = values[:, : options.dimensions]
        normalize = options.use_activation
        if normalize or (normalize is None and self.head.normalize):
            values = _normalized(values)
        return values[:, : self.head.dimensions]


def finished_choices(choices: Sequence[Choice]) -> list[PooledChoice]:
    """The choices of pooling queries that have ended. An aborted one has no part of a result."""
    if any(choice.finish_reason == "abort" for choice in choices):
        raise GenerationError("the request was aborted.")
    return [choice for choice in choices if isinstance(choice, PooledChoice)]


def similarity(one: Floats, other: Floats, measure: Similarity) -> float:
    """How alike two embeddings are. A distance is negated, so that higher is always closer."""
    if measure == "cosine":
        return float(_normalized(one) @ _normalized(other))
    if measure == "dot":
        return float(one @ other)
    return -float(np.linalg.norm(one - other, ord=2 if measure == "euclidean" else 1))


def _normalized(values: Floats) -> Floats:
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), _LEAST_NORM)


def _activate(values: Floats, activation: Activation) -> Floats:
    match activation:
        case "softmax":
            powers = np.exp(values - values.max(-1, keepdims=True))
            return powers / powers.sum(-1, keepdims=True)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -values))  # which cannot overflow
        case "tanh":
            return np.tanh(values)
        case "relu":
            return np.maximum(values, 0)
        case "identity":
            return values
