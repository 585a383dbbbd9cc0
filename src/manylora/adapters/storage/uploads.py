"""Writes an adapter that has no folder as the files that PEFT would have saved.

Such an adapter is an `Upload`, whose files came over HTTP, or is `Pushed` by a trainer in this
process as a state dict.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from manylora.adapters.formats.advice import SAVE_AGAIN
from manylora.adapters.formats.tensors import FLOATS, is_dense, wrong_type
from manylora.adapters.storage.adapter_files import CONFIG, WEIGHTS, check_size
from manylora.adapters.storage.blobs import writing
from manylora.spec.errors import AdapterError

_SAFETENSORS_NAMES = {dtype: name for name, dtype in FLOATS.items()}


@dataclass(frozen=True)
class Upload:
    """The contents of an adapter's files. A `Path` must be in `Registry.scratch`, and is moved."""

    config: bytes  # adapter_config.json
    weights: Path | bytes  # safetensors
    optional_files: Mapping[str, Path | bytes] = field(default_factory=dict)  # by file name


@dataclass(frozen=True)
class Pushed:
    """A trainer's state dict. The tensors are not copies, and may change once the load returns."""

    config: bytes  # adapter_config.json
    tensors: Mapping[str, Tensor]


def check_pushed(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Pushed:
    """Refuse a config or a state dict that could not be written to files."""
    if not isinstance(config, Mapping) or not isinstance(tensors, Mapping):
        raise AdapterError("the config and the tensors must each be a dict.")
    for key, tensor in tensors.items():
        if not isinstance(key, str) or not isinstance(tensor, Tensor):
            raise AdapterError(f"{key!r:.200} is not the name of a tensor.")
        if not is_dense(tensor):
            raise AdapterError(f"{key!r:.200} is sharded, sparse or without values. {SAVE_AGAIN}")
        if tensor.dtype not in _SAFETENSORS_NAMES:
            raise wrong_type(key, str(tensor.dtype))
    check_size("the state dict", sum(tensor.nbytes for tensor in tensors.values()))
    try:
        return Pushed(msgspec.json.encode(dict(config)), dict(tensors))
    except (TypeError, ValueError) as error:
        raise AdapterError(f"the config cannot be written as JSON: {error}") from error


def write_upload(upload: Upload, folder: Path) -> None:
    files = {CONFIG: upload.config, WEIGHTS[0]: upload.weights, **upload.optional_files}
    with writing():
        for name, content in files.items():
            target = folder / name
            if target.parent != folder:  # a few files, such as tool_use.jinja, are in a subfolder
                target.parent.mkdir(exist_ok=True)
            if isinstance(content, Path):
                content.rename(target)
            else:
                target.write_bytes(content)


def write_pushed(pushed: Pushed, folder: Path) -> None:
    """Write the config, and the tensors as safetensors.

    The safetensors library would hold the GIL throughout, and refuses tied or strided tensors.
    """
    # The widest types come first, so that each tensor is aligned.
    tensors = dict(sorted(pushed.tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))
    with writing():
        (folder / CONFIG).write_bytes(pushed.config)
        with (folder / WEIGHTS[0]).open("wb") as file:
            file.write(_safetensors_header(tensors))
            for tensor in tensors.values():
                # A contiguous tensor of one value may have any stride, but a view as bytes needs 1.
                flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
                file.write(flat.view(torch.uint8).numpy().data)


def _safetensors_header(tensors: Mapping[str, Tensor]) -> bytes:
    """The start of a file in which these tensors follow in order: a length, and padded JSON."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, tensor in tensors.items():
        end = start + tensor.nbytes
        header[key] = {
            "dtype": _SAFETENSORS_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        start = end
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
