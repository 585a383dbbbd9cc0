"""What the registry says about a name: an `Entry` once its adapter is read, `Unread` before."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from manylora.spec.pooling import TaskHead

SPLIT = "<split>"  # the `source` of a name that divides its traffic


@dataclass(frozen=True, eq=False)
class Entry:
    """One version of a name, without its tensors. Each load makes a new one."""

    name: str
    source: str  # as the caller gave it
    digest: str  # the hash of the adapter's content, by which the engine knows it
    rank: int
    created: int  # Unix time
    pinned: bool = False
    version: str = ""  # the id under which the store has it, if it does
    # The rest is copied from the `Adapter`, which documents it.
    has_extras: bool = False  # whether it changes more of the model than plain LoRA does
    vocab: int | None = None
    invocation: tuple[int, ...] = ()  # the tokens that switch an activated LoRA on
    #: Tokenizer and template files, by name. Entries with equal files share one mapping.
    text: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    task_head: TaskHead | None = field(default=None, repr=False)  # None if it generates text

    @property
    def kind(self) -> str:
        """What it is for: "generate", "classify", "token_classify" or "embed"."""
        return self.task_head.kind if self.task_head else "generate"


@dataclass(frozen=True, slots=True)
class Unread:
    """A split, or a stored name or subfolder whose adapter this server has not read.

    A *split* is a name that divides its traffic between adapters, and so has no content to read.
    """

    name: str
    source: str
    created: int = 0  # Unix time, if it is known
    pinned: bool = False
    digest: str | None = None  # known if another server of the cluster has read it
    rank: int | None = None  # known if the digest is
    kind: str | None = None  # likewise
