"""The tensors in a folder's safetensors files, by canonical name, checked as they are taken."""

import re
from collections.abc import Collection, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from manylora.checkpoint.source import weight_files
from manylora.spec.errors import ModelError
from manylora.spec.model.names import STACKS, TensorNames

FLOATS = ("F64", "F32", "F16", "BF16")
# Old checkpoints store the rotary frequencies, which transformers too computes anew. Scales for
# keys and values were measured without adapters, which change both.
_UNUSED = re.compile(r"\.(inv_freq|([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.output_scale)$")
_STACK = re.compile(rf"(.+\.experts)\.({'|'.join(STACKS)})(?:\.weight)?(_scale|_scale_inv)?")


class _Place(NamedTuple):
    """A tensor of a file, or of a stack of experts one's part."""

    file: Any
    key: str
    expert: int | None = None
    part: int = 0
    parts: int = 1

    def tensor(self) -> Tensor:
        whole: Tensor = self.file.get_tensor(self.key)
        if self.expert is None:
            return whole
        return whole[self.expert].tensor_split(self.parts)[self.part]


class Stored:
    def __init__(self, folder: Path, names: TensorNames) -> None:
        self._names = names
        self._places: dict[str, _Place] = {}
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
            for key in file.keys():  # noqa: SIM118
                self._add(file, key)
        self._unread = self._needed_names()
        self._skipped: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def dtype(self, name: str) -> str:
        if name not in self:
            raise ModelError(f"the checkpoint has no {name}, which its config.json calls for.")
        place = self._places[name]
        return place.file.get_slice(place.key).get_dtype()

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """With one of the `shapes`, if any are given. It maps the file: slices read only theirs."""
        if (dtype := self.dtype(name)) not in dtypes:
            raise ModelError(f"{name} is {dtype}, but config.json calls for {' or '.join(dtypes)}.")
        tensor = self._places[name].tensor()
        if shapes and (found := tuple(tensor.shape)) not in shapes:
            raise ModelError(f"{name} has shape {found}, but config.json calls for {shapes[0]}.")
        self._unread.discard(name)
        return tensor

    def drop_if_zero(self, name: str) -> None:
        if not self._places[name].tensor().float().any():
            self._unread.discard(name)

    def skip(self, module: str) -> None:
        self._skipped.add(module)

    def unread(self) -> list[str]:
        def owners(name: str) -> Iterator[str]:
            return accumulate(name.split("."), "{}.{}".format)

        return sorted(name for name in self._unread if self._skipped.isdisjoint(owners(name)))

    def spelled(self, module: str) -> str:
        """As the files name it, and so the patterns of their quantization_config."""
        for kind in ("weight", "qweight", "weight_packed"):
            if place := self._places.get(f"{module}.{kind}"):
                return place.key.removesuffix(f".{kind}")
        return module

    def is_half(self, name: str) -> bool:
        return name in self and self._places[name].parts > 1

    def _needed_names(self) -> set[str]:
        """All but those of the tensors that the model is known not to use."""
        unused_layers: tuple[str, ...] = ()
        if self._names.unused_layer_mark is not None:
            mark = f".{self._names.unused_layer_mark}."
            marked = [name for name in self._places if mark in name]
            unused_layers = tuple(name.partition(mark)[0] + "." for name in marked)
        return {
            name
            for name in self._places
            if not (
                _UNUSED.search(name)
                or self._names.is_unused(name)
                or name.startswith(unused_layers)
            )
        }

    def _add(self, file: Any, key: str) -> None:
        places = {(name := self._names.canonical(key)): _Place(file, key)}
        if (found := _STACK.fullmatch(name)) and len(shape := file.get_slice(key).get_shape()) == 3:
            path, modules, kind = found[1], STACKS[found[2]], f"weight{found[3] or ''}"
            parts = len(modules) if shape[1] > 1 else 1  # one scale can serve both
            places = {
                f"{path}.{expert}.{module}.{kind}": _Place(file, key, expert, i % parts, parts)
                for expert in range(shape[0])
                for i, module in enumerate(modules)
            }
        for name, place in places.items():
            if (first := self._places.get(name, place).key) != key:
                raise ModelError(f"the checkpoint holds one tensor twice, as {first} and {key}.")
            self._places[name] = place
