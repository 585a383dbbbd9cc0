"""Named tensors from a safetensors or pickle file, which is trusted in nothing."""

import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from manylora.adapters.sources import check_size
from manylora.spec.errors import AdapterError

_AGAIN = "If it is cut off or still being written, load it again once it is whole."


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read into memory. A mapped file could change under the tensors, or kill the process."""
    try:
        before = path.stat()
        check_size(str(path), before.st_size)
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise AdapterError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        tensors = _read_pickle(path) if path.suffix == ".bin" else _read_safetensors(path)
        after = path.stat()
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error}") from error
    if (before.st_mtime_ns, before.st_size) != (after.st_mtime_ns, after.st_size):
        raise AdapterError(f"{path} changed while it was read. Load it again once it is whole.")
    return tensors


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            return {key: file.get_tensor(key) for key in file.offset_keys()}
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise AdapterError(f"{path} is not a valid safetensors file: {error}. {_AGAIN}") from error


def _read_pickle(path: Path) -> dict[str, Tensor]:
    only_tensors = f"{path} holds something other than named tensors. Save it as safetensors."
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(f"{path}, unpacked,", sum(part.file_size for part in archive.infolist()))
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=False)
    except (AdapterError, PermissionError):
        raise
    except pickle.UnpicklingError as error:  # its message advises turning the protection off
        raise AdapterError(only_tensors) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise AdapterError(f"{path} is not a valid torch file: {error}. {_AGAIN}") from error
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and _is_dense(value) for key, value in content.items()
    ):
        raise AdapterError(only_tensors)
    # Strides and shared storage let a small file claim any size.
    for key, tensor in content.items():
        if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise AdapterError(f"{key!r:.200} claims more values than {path} holds for it.")
    check_size(f"{path}, unpacked,", sum(tensor.nbytes for tensor in content.values()))
    return content


def _is_dense(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
    )
