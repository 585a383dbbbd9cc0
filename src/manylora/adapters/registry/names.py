"""What an adapter may be called, and the names that the subfolders of `--lora-dir` have."""

import os
from collections.abc import Collection, Iterable

from manylora.spec.errors import AdapterError

MAX_NAME_CHARS = 256
Directory = str | os.PathLike[str]


def check_name(name: str, reserved: Collection[str]) -> None:
    if problem := _problem(name, reserved):
        raise AdapterError(f'adapter "{shown(name)}": {problem}')


def shown(name: str) -> str:
    """A name that may be anything, made fit for a message."""
    return repr(name[:MAX_NAME_CHARS])[1:-1]


def _problem(name: str, reserved: Collection[str]) -> str | None:
    if not 0 < len(name) <= MAX_NAME_CHARS:
        return f"a name has 1 to {MAX_NAME_CHARS} characters, not {len(name)}."
    if "," in name or not name.isprintable() or name != name.strip():
        return "a name holds no comma or control character, and no space at either end."
    if name in reserved:
        return "this is the base model's name. Choose another."
    return None


class Subfolders:
    """It asks the file system each time, so it holds nothing and misses nothing added later."""

    def __init__(self, directories: Iterable[Directory], reserved: Collection[str] = ()) -> None:
        self._reserved = reserved
        self._roots = [os.path.realpath(os.path.expanduser(each)) for each in directories]
        for root in self._roots:
            try:
                os.scandir(root).close()
            except OSError as error:
                raise _unreadable(root, error) from error

    def find(self, name: str) -> str | None:
        """The real path of the first subfolder of this name."""
        if self._is_usable(name):
            for root in self._roots:
                if folder := self._inside(os.path.join(root, name)):
                    return folder
        return None

    def scan(self) -> dict[str, str]:
        """What `find` gives for every name."""
        found: dict[str, str] = {}
        for root in self._roots:
            try:
                with os.scandir(root) as children:
                    for child in children:
                        if child.name in found or not self._is_usable(child.name):
                            continue
                        if child.is_dir(follow_symlinks=False):
                            found[child.name] = child.path
                        elif child.is_symlink() and (folder := self._inside(child.path)):
                            found[child.name] = folder
            except OSError as error:
                raise _unreadable(root, error) from error
        return dict(sorted(found.items()))

    def _is_usable(self, name: str) -> bool:
        return not (name.startswith(".") or os.sep in name or _problem(name, self._reserved))

    def _inside(self, path: str) -> str | None:
        real = os.path.realpath(path)
        within = any(real.startswith(os.path.join(root, "")) for root in self._roots)
        return real if within and os.path.isdir(real) else None


def _unreadable(root: str, error: OSError) -> AdapterError:
    return AdapterError(f"cannot list the adapters in {root}: {error.strerror}.")
