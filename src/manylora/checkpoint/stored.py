"""The tensors in a folder's safetensors files, checked as they are taken."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from manylora.checkpoint.source import weight_files
from manylora.spec.errors import ModelError

FLOATS = ("F64", "F32", "F16", "BF16")
# Old checkpoints store the rotary frequencies, which transformers too computes anew. Scales for
# keys and values were measured without adapters, which change both.
_UNUSED = re.compile(r"\.(inv_freq|([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.output_scale)$")


class Stored:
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
        self.unread = {name for name in self._files if not _UNUSED.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def dtype(self, name: str) -> str:
        if name not in self:
            raise ModelError(f"the checkpoint has no {name}, which its config.json calls for.")
        return self._files[name].get_slice(name).get_dtype()

    def take(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
        """With one of the `shapes`, if any are given. It maps the file: slices read only theirs."""
        if (dtype := self.dtype(name)) not in dtypes:
            raise ModelError(f"{name} is {dtype}, but config.json calls for {' or '.join(dtypes)}.")
        tensor = self._files[name].get_tensor(name)
        if shapes and (found := tuple(tensor.shape)) not in shapes:
            raise ModelError(f"{name} has shape {found}, but config.json calls for {shapes[0]}.")
        self.unread.discard(name)
        return tensor

    def drop_if_zero(self, name: str) -> None:
        if not self._files[name].get_tensor(name).float().any():
            self.unread.discard(name)
