"""The files beside an adapter that say how it reads and writes text."""

from pathlib import Path

from manylora.adapters.storage.sources import TEXT_FILES
from manylora.spec.errors import AdapterError
from manylora.spec.settings import format_size

MAX_TEXT_BYTES = 64 * 2**20  # for all files together; the largest tokenizers take about half


def read_text(folder: Path) -> dict[str, bytes]:
    files, left = {}, MAX_TEXT_BYTES
    for name in TEXT_FILES:
        try:
            if not (path := folder / name).is_file():
                continue
            with path.open("rb") as file:
                files[name] = file.read(min(path.stat().st_size, left) + 1)
        except OSError as error:
            raise AdapterError(f"cannot read {path}: {error}") from error
        if (left := left - len(files[name])) < 0:
            raise AdapterError(
                f"with {name}, the tokenizer files in {folder} pass the limit of "
                f"{format_size(MAX_TEXT_BYTES)}. Remove them to use the base model's."
            )
        if files[name].startswith(b"version https://git-lfs"):
            raise AdapterError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    return files
