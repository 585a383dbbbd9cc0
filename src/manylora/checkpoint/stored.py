"""Finds the tensors in a folder's safetensors files, and checks each as it is taken.

Tensors go by their canonical names (see `spec/model/names.py`). A *stack* is a 3-D tensor that
holds one matrix for each expert. It is presented here as a separate tensor for each expert and
projection, so that nobody else needs to know how the experts were saved.
"""

import re
from collections.abc import Collection
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from manylora.checkpoint.source import weight_files
from manylora.spec.errors import MissingTensorError, ModelError
from manylora.spec.model.names import ROUTED, STACKS, TensorNames

FLOATS = ("F64", "F32", "F16", "BF16")
# Tensors that are ignored on purpose. Old checkpoints store the rotary frequencies, which
# transformers too computes anew. Scales for an FP8 KV cache were measured without adapters, which
# change both keys and values.
_UNUSED = re.compile(r"\.(inv_freq|([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.output_scale)$")
# Matches a stack's name. The groups are the experts' module, the projection and a suffix.
_STACK = re.compile(rf"(.+\.experts)\.({'|'.join(STACKS)})(?:\.weight)?(_\w+)?")
# By a stack's suffix: the name that one module's part of it takes, and the stack's dimensions.
_STACK_KINDS = {
    None: ("weight", 3),
    "_bias": ("bias", 2),
    "_packed": ("weight_packed", 3),  # compressed-tensors' integers
    "_scale": ("weight_scale", 3),  # theirs, or FP8's
    "_scale_inv": ("weight_scale_inv", 3),
    "_blocks": ("blocks", 4),  # MXFP4
    "_scales": ("scales", 3),
}
# Matches a tensor of one expert's one projection, as they all are once stacks are taken apart.
_OF_ONE_EXPERT = re.compile(r".+\.experts\.\d+\.(gate|up|down)_proj\..+")
_WHOLE = slice(None)


class _Location(NamedTuple):
    """A tensor of a file, or one module's part of one expert in a stack."""

    file: Any  # an open safetensors file
    key: str
    expert: int | None = None  # its index in a stack
    outputs: slice = _WHOLE  # the module's, since a stack may fuse gate_proj and up_proj
    transposed: bool = False  # whether the file has the expert's matrix as [inputs, outputs]

    def tensor(self) -> Tensor:
        whole: Tensor = self.file.get_tensor(self.key)
        if self.expert is None:
            return whole
        of_expert = whole[self.expert].T if self.transposed else whole[self.expert]
        return of_expert[self.outputs]


class StoredTensors:
    """An index of a checkpoint's tensors, which also notes those that nobody has read."""

    def __init__(self, folder: Path, names: TensorNames) -> None:
        self._names = names
        self._locations: dict[str, _Location] = {}
        stored: list[tuple[Any, str]] = []  # each tensor's file and key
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
            stored += [(file, key) for key in file.keys()]  # noqa: SIM118
        self._transposed_by_shape = _transposed_by_shape(stored, names)
        for file, key in stored:
            self._add(file, key)
        self._unread = self._needed_names()
        self._skipped: set[str] = set()  # modules

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def dtype(self, name: str) -> str:
        """A tensor's type as safetensors names it, such as "BF16"."""
        if name not in self:
            self._refuse_other_layout_of_experts(name)
            raise MissingTensorError(
                f"the checkpoint has no {name}, which its config.json calls for."
            )
        location = self._locations[name]
        return location.file.get_slice(location.key).get_dtype()

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """Return a tensor and count it as read.

        It must have one of the `dtypes`, and one of the `shapes` if any are given. The tensor is
        mapped from its file, so a caller that slices it reads only that slice from the disk.
        """
        dtype = self.dtype(name)
        if dtype not in dtypes:
            raise ModelError(f"{name} is {dtype}, but config.json calls for {' or '.join(dtypes)}.")
        tensor = self._locations[name].tensor()
        found = tuple(tensor.shape)
        if shapes and found not in shapes:
            raise ModelError(f"{name} has shape {found}, but config.json calls for {shapes[0]}.")
        self._unread.discard(name)
        return tensor

    def ignore_if_zero(self, name: str) -> None:
        """Count a tensor as read if it holds only zeros, since leaving it out changes nothing."""
        if not self._locations[name].tensor().float().any():
            self._unread.discard(name)

    def skip(self, module: str) -> None:
        """Count all tensors in a module as read, as for an expert that another rank holds."""
        self._skipped.add(module)

    def unread(self) -> list[str]:
        """The tensors that the model should use, but that were neither taken nor skipped.

        A checkpoint that still has any once the model is loaded is refused.
        """
        unread = []
        for name in self._unread:
            enclosing_modules = accumulate(name.split("."), "{}.{}".format)  # "a", "a.b", ...
            if self._skipped.isdisjoint(enclosing_modules):
                unread.append(name)
        return sorted(unread)

    def name_in_files(self, module: str) -> str:
        """A module's name as the files spell it, which is what a quantization_config matches."""
        for parameter in ("weight", "qweight", "weight_packed"):
            location = self._locations.get(f"{module}.{parameter}")
            if location:
                return location.key.removesuffix(f".{parameter}").removesuffix("_packed")
        return module

    def is_half_of_fused(self, name: str) -> bool:
        """Whether a tensor is the gate's or the up projection's part of a stack with both.

        The FP8 reader asks, since it must refuse a block of scales that spans both parts.
        """
        if name not in self or self._locations[name].expert is None:
            return False
        return ".gate_up_proj" in self._names.canonical(self._locations[name].key)

    def _refuse_other_layout_of_experts(self, missing: str) -> None:
        """If an expert's tensor is missing because the experts are saved in another way, say so."""
        owner, routed, _ = missing.partition(ROUTED)
        if not routed:
            return
        for name, location in self._locations.items():
            if name.startswith(owner + routed) and not _OF_ONE_EXPERT.fullmatch(name):
                raise ModelError(
                    f"the checkpoint holds {location.key}, and experts in that layout are not "
                    "supported. Each expert needs a separate matrix for each projection, unless "
                    "they are stacked in 16 bits, FP8, MXFP4 or compressed-tensors' integers."
                )

    def _needed_names(self) -> set[str]:
        """The names of all tensors but those that the model is known not to use."""
        unused_layers: tuple[str, ...] = ()
        # A layer with a module of this name is never run, as one for multi-token prediction.
        if self._names.unused_layer_mark is not None:
            mark = f".{self._names.unused_layer_mark}."
            marked = [name for name in self._locations if mark in name]
            unused_layers = tuple(name.partition(mark)[0] + "." for name in marked)
        return {
            name
            for name in self._locations
            if not (
                _UNUSED.search(name)
                or self._names.is_unused(name)
                or name.startswith(unused_layers)
            )
        }

    def _add(self, file: Any, key: str) -> None:
        """Index one tensor of a file, under one name or, for a stack, under many."""
        # An embedding model is saved as the decoder alone, whose names lack their first part.
        is_bare = key.startswith(("layers.", "embed_tokens.", "norm."))
        canonical = self._names.canonical(f"model.{key}" if is_bare else key)
        locations = self._unstack(file, key, canonical) or {canonical: _Location(file, key)}
        for name, location in locations.items():
            earlier = self._locations.get(name)
            if earlier and earlier.key != key:
                raise ModelError(
                    f"the checkpoint holds one tensor twice, as {earlier.key} and {key}."
                )
            self._locations[name] = location

    def _unstack(self, file: Any, key: str, canonical: str) -> dict[str, _Location]:
        """Name a stack's parts as if each expert had its own modules. Other tensors give none."""
        found = _STACK.fullmatch(canonical)
        if not found or found[3] not in _STACK_KINDS:
            return {}
        owner, stack, suffix = found.groups()
        kind, dimensions = _STACK_KINDS[suffix]
        shape = file.get_slice(key).get_shape()
        if len(shape) != dimensions:
            return {}
        names = self._names
        if kind.startswith("weight_scale") and names.interleaved_stacks:
            raise ModelError(
                f"{key} belongs to a quantized stack whose gate and up outputs alternate, which is "
                "supported only in MXFP4. Use that, or the 16-bit one with --quantization fp8."
            )

        # Only the weights themselves are ever transposed, with their FP8 scales.
        is_transposed = names.transposed_stacks or (owner, stack) in self._transposed_by_shape
        transposed = is_transposed and kind.startswith("weight")
        outputs = shape[2] if transposed else shape[1]
        parts = names.stack_outputs(stack, outputs)
        if outputs == 1:  # one scale serves both gate and up
            parts = dict.fromkeys(parts, _WHOLE)
        return {
            f"{owner}.{expert}.{module}.{kind}": _Location(file, key, expert, part, transposed)
            for expert in range(shape[0])
            for module, part in parts.items()
        }


def _transposed_by_shape(stored: list[tuple[Any, str]], names: TensorNames) -> set[tuple[str, str]]:
    """The stacks that are [experts, inputs, outputs], in a family that has them either way round.

    Each is given as the experts' module and the projection.
    """
    if names.either_way_stacks_hidden is None:
        return set()
    transposed = set()
    for file, key in stored:
        found = _STACK.fullmatch(names.canonical(key))
        if not found or found[3]:  # scales follow their weights, whose shape alone can tell
            continue
        owner, stack, _ = found.groups()
        shape = file.get_slice(key).get_shape()
        if len(shape) == 3 and names.is_transposed(stack, shape):
            transposed.add((owner, stack))
    return transposed
