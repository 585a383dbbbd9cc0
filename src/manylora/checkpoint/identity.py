"""Tells whether a checkpoint's weight files are still those that a model was first read from."""

from pathlib import Path
from typing import NamedTuple

from manylora.checkpoint.source import weight_files
from manylora.spec.errors import ModelError
from manylora.spec.settings import Settings


class _Stamp(NamedTuple):
    size: int
    modified_ns: int


class CheckpointIdentity:
    """The size and modification time of each weight file. Make it before the weights are read.

    A hash would be surer, but would read the whole checkpoint once more at each start and wake.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps = {name: _stamp(folder / name) for name in weight_files(folder)}

    @classmethod
    def of(cls, settings: Settings, folder: Path) -> "CheckpointIdentity | None":
        """The identity of a model's files, or None if its weights are random and need none."""
        if settings.load_format == "dummy":
            return None
        return cls(folder)

    def check(self) -> None:
        """Raise a `ModelError` if a weight file is missing, has changed or is new."""
        for name, first in self._stamps.items():
            present = _stamp(self._folder / name)
            if present is None:
                raise self._refusal(name, "is missing")
            if present != first:
                raise self._refusal(name, "has another size or modification time than at the start")
        for name in weight_files(self._folder):
            if name not in self._stamps:
                raise self._refusal(name, "was not among the weight files at the start")

    def _refusal(self, name: str, finding: str) -> ModelError:
        return ModelError(
            f"{self._folder / name} {finding}. Put the original files back with their "
            "modification times (mv or cp -p) and wake again, or restart to serve new weights."
        )


def _stamp(path: Path) -> _Stamp | None:
    if not path.is_file():
        return None
    status = path.stat()
    return _Stamp(status.st_size, status.st_mtime_ns)
