"""Serve thousands of LoRA adapters on one base model, in one batch."""

from typing import TYPE_CHECKING

from manylora.spec.errors import (
    AdapterError,
    AdapterNotFoundError,
    EngineError,
    GenerationError,
    ManyloraError,
    ModelError,
    RequestError,
    WakeError,
)
from manylora.spec.sampling import Sampling

if TYPE_CHECKING:
    from manylora.frontend.library.llm import LLM
    from manylora.frontend.results import Classification, Delta, Embedding, Result, TokenLogprob

__all__ = [
    "LLM",
    "AdapterError",
    "AdapterNotFoundError",
    "Classification",
    "Delta",
    "Embedding",
    "EngineError",
    "GenerationError",
    "ManyloraError",
    "ModelError",
    "RequestError",
    "Result",
    "Sampling",
    "TokenLogprob",
    "WakeError",
]


def __getattr__(name: str) -> type:
    # `LLM` brings torch, which takes seconds that `manylora --help` should not.
    if name == "LLM":
        from manylora.frontend.library import llm

        return llm.LLM
    if name in ("Classification", "Delta", "Embedding", "Result", "TokenLogprob"):
        from manylora.frontend import results

        return getattr(results, name)
    raise AttributeError(f"module 'manylora' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
