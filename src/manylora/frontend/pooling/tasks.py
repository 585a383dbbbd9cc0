"""Finds the task head that a query is answered with, or says where the query should have gone.

A *task head* is what a classifier or an embedding adapter has in the LM head's place. A query with
`pooling` asks for vectors, and its *task* says for which. The base model and adapters that generate
have no such head, but can embed.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from manylora.frontend.query import PoolingOptions, Query, Task
from manylora.spec.errors import RequestError
from manylora.spec.pooling import NO_PAD_TOKEN, Kind, TaskHead

#: For each task, what it does in words, and the kinds of head that can do it. None is no head.
_TASKS: dict[Task, tuple[str, tuple[Kind | None, ...]]] = {
    "embed": ("embed", (None, "embed")),
    "token_embed": ("embed tokens", (None, "embed")),
    "classify": ("classify a text", ("classify",)),
    "token_classify": ("classify tokens", ("token_classify",)),
    "any_classify": ("classify", ("classify", "token_classify")),
    "score": ("score a pair of texts", ("classify",)),
}
_ADVICE: dict[Kind | None, str] = {
    None: "generates text. Use /v1/chat/completions or /v1/completions (LLM.chat, LLM.generate)",
    "embed": "is for embeddings. Use /v1/embeddings, /score or /rerank (LLM.embed)",
    "classify": "is a classifier. Use /classify (LLM.classify)",
    "token_classify": "classifies tokens. Use /pooling (LLM.classify)",
}


@dataclass(frozen=True)
class BaseHead:
    """What the base model's folder contributes."""

    head: TaskHead | None  # with which it embeds; None if it cannot
    refusal: str = ""  # why not
    pad_token: int = NO_PAD_TOKEN


def find_head(query: Query, own: TaskHead | None, base: BaseHead) -> TaskHead | None:
    """The head for this query, or None if it generates. `own` is that of the query's adapter."""
    options = query.pooling
    kind = own.kind if own else None
    if options is None:
        if own is not None:
            raise _wrong_task_error(query, kind, "generate text")
        return None
    if options.task is not None:
        wanted, able_kinds = _TASKS[options.task]
        if kind not in able_kinds:
            raise _wrong_task_error(query, kind, wanted)

    # An embedding adapter that lacks sentence-transformers' files is pooled as the base model is.
    if own is None or (own.kind == "embed" and not own.from_files):
        if base.head is None:
            raise RequestError(f"the base model cannot embed: {base.refusal}", "model")
        head = base.head
    elif own.kind == "classify" and own.pad_token is None:
        head = replace(own, pad_token=base.pad_token)
    else:
        head = own
    _check_options(options, head)
    return head


def is_by_token(options: PoolingOptions, head: TaskHead) -> bool:
    """Whether the result has a vector for each token."""
    return head.kind == "token_classify" or options.task == "token_embed"


def _check_options(options: PoolingOptions, head: TaskHead) -> None:
    if options.dimensions is not None and head.kind != "embed":
        raise RequestError("dimensions is for embeddings, and this is a classifier.", "dimensions")
    if options.second_text is not None and head.kind != "classify":
        raise RequestError("only a sequence classifier reads a pair of texts.", "model")
    if options.task == "score" and head.outputs != 1:
        raise RequestError(
            f"a score needs a classifier with one output, and this has {head.outputs}. Use "
            "/classify.",
            "model",
        )


def _wrong_task_error(query: Query, kind: Kind | None, wanted: str) -> RequestError:
    if isinstance(query.adapter, str):
        subject = f'adapter "{query.adapter}"'
    else:
        # A mix is several adapters with weights, applied together.
        subject = "this mix" if query.adapter else "the base model"
    return RequestError(f"{subject} cannot {wanted}: it {_ADVICE[kind]}.", "model")
