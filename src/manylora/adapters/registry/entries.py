"""What the registry says about a name: an `Entry` once its adapter is read, `Unread` before."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Entry:
    """One version of a name, without its tensors. Each load makes a new one."""

    name: str
    source: str  # as the caller gave it
    digest: str
    rank: int
    created: int  # Unix time
    pinned: bool = False
    # The rest is copied from the `Adapter`, which documents it.
    has_extras: bool = False
    vocab: int | None = None
    invocation: tuple[int, ...] = ()
    text: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # one object if equal


@dataclass(frozen=True, slots=True)
class Unread:
    """A saved name or a subfolder of `--lora-dir` whose adapter this server has not read."""

    name: str
    source: str
    created: int = 0  # Unix time, if it is known
    pinned: bool = False
    digest: str | None = None  # known if another server of the cluster has read it
    rank: int | None = None  # known if the digest is
