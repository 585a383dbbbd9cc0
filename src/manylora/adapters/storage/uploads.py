"""From what a trainer or a client hands over to the files that PEFT would have saved."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from manylora.adapters.formats.tensors import FLOATS, SAVE_AGAIN, is_dense, wrong_type
from manylora.adapters.storage.blobs import writing
from manylora.adapters.storage.sources import CONFIG, WEIGHTS, check_size
from manylora.spec.errors import AdapterError

_KINDS = {dtype: kind for kind, dtype in FLOATS.items()}


@dataclass(frozen=True)
class Upload:
    config: bytes  # adapter_config.json
    weights: Path | bytes  # safetensors; a file is moved from `Registry.scratch`


@dataclass(frozen=True)
class Pushed:
    config: bytes
    tensors: Mapping[str, Tensor]  # still the caller's


def check_pushed(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Pushed:
    if not isinstance(config, Mapping) or not isinstance(tensors, Mapping):
        raise AdapterError("the config and the tensors must each be a dict.")
    for key, tensor in tensors.items():
        if not isinstance(key, str) or not isinstance(tensor, Tensor):
            raise AdapterError(f"{key!r:.200} is not the name of a tensor.")
        if not is_dense(tensor):
            raise AdapterError(f"{key!r:.200} is sharded, sparse or without values. {SAVE_AGAIN}")
        if tensor.dtype not in _KINDS:
            raise wrong_type(key, str(tensor.dtype))
    check_size("the state dict", sum(tensor.nbytes for tensor in tensors.values()))
    try:
        return Pushed(msgspec.json.encode(dict(config)), dict(tensors))
    except (TypeError, ValueError) as error:
        raise AdapterError(f"the config cannot be written as JSON: {error}") from error


def write_upload(upload: Upload, folder: Path) -> None:
    weights, target = upload.weights, folder / WEIGHTS[0]
    with writing():
        (folder / CONFIG).write_bytes(upload.config)
        if isinstance(weights, Path):
            weights.rename(target)
        else:
            target.write_bytes(weights)


def write_pushed(pushed: Pushed, folder: Path) -> None:
    """Tensor by tensor, which leaves the GIL free, and takes tied and strided ones as they are."""
    # The widest types come first, so that each tensor is aligned.
    tensors = sorted(pushed.tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in tensors:
        span = end, (end := end + tensor.nbytes)
        header[key] = {
            "dtype": _KINDS[tensor.dtype],
            "shape": [*tensor.shape],
            "data_offsets": span,
        }
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    with writing():
        (folder / CONFIG).write_bytes(pushed.config)
        with (folder / WEIGHTS[0]).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, tensor in tensors:
                flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
                file.write(flat.view(torch.uint8).numpy().data)
