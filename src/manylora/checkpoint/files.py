"""A base model's tensors, from its safetensors files or made up."""

import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from manylora.checkpoint.source import weight_files
from manylora.spec.errors import ModelError
from manylora.spec.sites import EMBEDDING, HEAD, Run

_FLOATS = ("F64", "F32", "F16", "BF16")


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        """A part of a tensor of this `shape`, without any padding. It may be a view of a file."""

    def unread(self) -> list[str]: ...


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        for name in weight_files(folder):
            if not (folder / name).is_file():
                raise ModelError(
                    f"{folder} has no {name}. Weights are read from safetensors files only; "
                    "transformers' save_pretrained writes them."
                )
            try:
                file = safe_open(folder / name, "pt")
            except (SafetensorError, OSError) as error:
                raise ModelError(
                    f"{folder / name} is cut off, a Git LFS pointer or otherwise damaged "
                    f"({error}). Download it again."
                ) from error
            self._files |= dict.fromkeys(file.keys(), file)
        # Old checkpoints store the rotary frequencies, which transformers too computes anew.
        self._unread = {name for name in self._files if not name.endswith(".inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        if name not in self:
            raise ModelError(f"the checkpoint has no {name}, which its config.json calls for.")
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            found = tuple(stored.get_shape())
            raise ModelError(f"{name} has shape {found}, but config.json calls for {shape}.")
        if stored.get_dtype() not in _FLOATS:
            raise ModelError(f"{name} is {stored.get_dtype()}; quantized weights are unsupported.")
        self._unread.discard(name)
        return stored[_slices(shape, part)]

    def unread(self) -> list[str]:
        return sorted(self._unread)

    def module_weight(self, path: str, kind: str = "weight") -> Tensor:
        """A module's whole weight or bias, as stored. A tied head's is the embedding's."""
        if path == HEAD and f"{HEAD}.weight" not in self:
            path = EMBEDDING
        if (name := f"{path}.{kind}") not in self:
            raise ModelError(f"the checkpoint has no {name}, which its config.json calls for.")
        return self._files[name].get_tensor(name)


class RandomTensors:
    """Weights that keep activations near unit size, the same on every run."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *part: Run) -> Tensor:
        sizes = [each.stop - each.start for each in _slices(shape, part)]
        tensor = torch.empty(sizes, device=self._device, dtype=self._dtype)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(float("norm" in name), shape[-1] ** -0.5, generator=generator)

    def unread(self) -> list[str]:
        return []


def _slices(shape: tuple[int, ...], part: tuple[Run, ...]) -> tuple[slice, ...]:
    runs = *part, *map(Run.whole, shape[len(part) :])
    return tuple(slice(min(r.start, n), min(r.stop, n)) for r, n in zip(runs, shape, strict=True))
