"""`--lora-dir`: each subfolder of these directories is an adapter with the subfolder's name."""

import os
from collections.abc import Collection, Iterable

from manylora.adapters.names.rules import name_problem
from manylora.adapters.storage.state import Directory
from manylora.spec.errors import AdapterError


class Subfolders:
    """Asks the file system each time, so it takes no memory and misses no folder added later.

    If two directories have a subfolder of the same name, the first one's counts. A link counts
    only if it leads to a folder inside one of the directories.
    """

    def __init__(self, directories: Iterable[Directory], reserved: Collection[str] = ()) -> None:
        """`reserved` are the base model's names. A subfolder with one of them is ignored."""
        self._reserved = reserved
        self._roots = [os.path.realpath(os.path.expanduser(each)) for each in directories]
        for root in self._roots:
            try:
                os.scandir(root).close()
            except OSError as error:
                raise _unreadable(root, error) from error

    def find(self, name: str) -> str | None:
        """The real path of the subfolder with this name, or None."""
        if not self._is_valid_name(name):
            return None
        for root in self._roots:
            folder = self._confined(os.path.join(root, name))
            if folder:
                return folder
        return None

    def scan(self) -> dict[str, str]:
        """The real path of every subfolder, by name. It blocks."""
        found: dict[str, str] = {}
        for root in self._roots:
            try:
                with os.scandir(root) as children:
                    for child in children:
                        if child.name in found or not self._is_valid_name(child.name):
                            continue
                        folder = self._folder_of(child)
                        if folder:
                            found[child.name] = folder
            except OSError as error:
                raise _unreadable(root, error) from error
        return dict(sorted(found.items()))

    def _is_valid_name(self, name: str) -> bool:
        if name.startswith(".") or os.sep in name:
            return False
        return name_problem(name, self._reserved) is None

    def _folder_of(self, child: os.DirEntry[str]) -> str | None:
        """Like `_confined`, but without a system call for a plain folder."""
        if child.is_dir(follow_symlinks=False):
            return child.path
        if child.is_symlink():
            return self._confined(child.path)
        return None

    def _confined(self, path: str) -> str | None:
        """Where a path leads, if that is a folder inside one of the directories."""
        real = os.path.realpath(path)
        is_inside = any(real.startswith(os.path.join(root, "")) for root in self._roots)
        if is_inside and os.path.isdir(real):
            return real
        return None


def _unreadable(root: str, error: OSError) -> AdapterError:
    return AdapterError(f"cannot list the adapters in {root}: {error.strerror}.")
