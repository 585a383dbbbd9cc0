"""Reads the tokenizer, chat templates and generation config that lie beside an adapter."""

from pathlib import Path

from manylora.adapters.storage.adapter_files import MAX_TEXT_BYTES, TEXT_FILES
from manylora.spec.errors import AdapterError
from manylora.spec.settings import format_size


def read_text(folder: Path) -> dict[str, bytes]:
    """Return the contents of those `TEXT_FILES` that the folder has, by name."""
    files = {}
    bytes_left = MAX_TEXT_BYTES
    for name in TEXT_FILES:
        path = folder / name
        try:
            if not path.is_file():
                continue
            with path.open("rb") as file:  # one byte past the limit shows that it is passed
                content = file.read(min(path.stat().st_size, bytes_left) + 1)
        except OSError as error:
            raise AdapterError(f"cannot read {path}: {error}") from error
        bytes_left -= len(content)
        if bytes_left < 0:
            raise AdapterError(
                f"with {name}, the tokenizer files in {folder} pass the limit of "
                f"{format_size(MAX_TEXT_BYTES)}. Remove them to use the base model's."
            )
        if content.startswith(b"version https://git-lfs"):
            raise AdapterError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
        files[name] = content
    return files
