"""Norms, biases and projections that an adapter saved whole.

Trainers often save parameters that they never changed, so only the differences are kept.

`saved.roles.whole(name)` gives the file's key for each such parameter, by its module's *path*. The
`ENDS`, which are the embedding and the head, are left to `vocabulary.py`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from manylora.adapters.canonical import Lora
from manylora.adapters.formats.advice import MERGE
from manylora.adapters.formats.keys import ENDS
from manylora.adapters.formats.saved import SavedAdapter
from manylora.spec.errors import AdapterError
from manylora.spec.model.names import CHOICE_BIAS, ROUTER

#: Reads a parameter of the base model by its module's path and its name, as
#: `Checkpoint.module_weight` does. "weight" is the matrix as it is served, and "original" is the
#: matrix before any quantization at load. It gives None if the base's weights are not at hand.
BaseWeight = Callable[[str, str], Tensor | None]

PIECE_ROWS = 2048  # rows that are worked on at a time, so that casting a head takes little memory


def differing_rows(saved: Tensor, base: Tensor) -> Tensor:
    """A mask of the rows that are not the base's, neither exactly nor rounded to 16 bits."""
    masks = []
    for saved_rows, base_rows in zip(saved.split(PIECE_ROWS), base.split(PIECE_ROWS), strict=True):
        if saved_rows.dtype == base_rows.dtype and torch.equal(saved_rows, base_rows):
            masks.append(torch.zeros(len(base_rows), dtype=torch.bool))
            continue
        values = saved_rows.float()
        differs = torch.ones(len(base_rows), dtype=torch.bool)
        for trainers_dtype in {base_rows.dtype, torch.bfloat16, torch.float16}:
            differs &= (values != base_rows.to(trainers_dtype).float()).any(1)
        masks.append(differs)
    return torch.cat(masks)


def check_projections(saved: SavedAdapter, base_weight: BaseWeight) -> None:
    """Refuse a saved projection or router that is not the base's, since none can be replaced."""
    for path, key in saved.roles.whole("weight").items():
        if path in saved.sites.modules and path not in ENDS:
            matrix = saved.tensor(key, *saved.shape(path))
            base = base_weight(path, "original")
            if base is not None and differing_rows(matrix, base).any():
                raise _replaced_error(saved, path, key)
    # Some routers also have a bias that is added to the scores only to choose the experts.
    for path, key in saved.roles.whole(CHOICE_BIAS).items():
        bias = saved.tensor(key, saved.shape(path)[0])
        base = base_weight(path, CHOICE_BIAS)
        if base is not None and _differs(bias, base):
            raise _replaced_error(saved, path, key)


def changed_norms(saved: SavedAdapter, base_weight: BaseWeight) -> dict[str, Tensor]:
    """The weights of the norms that differ from the base's, as the model multiplies by them."""
    norms = {}
    for path, key in saved.roles.whole("weight").items():
        if norm := saved.sites.norms.get(path):
            weight = saved.tensor(key, norm.size)
            if _differs(weight, base_weight(path, "weight")):
                norms[path] = weight.float() + saved.model.norm_offset_of(path)
    return norms


def bias_shifts(
    saved: SavedAdapter, loras: dict[str, Lora], base_weight: BaseWeight
) -> dict[str, Tensor]:
    """What to add to each module's bias, where that is not zero.

    A saved bias replaces the base's. The bias of lora_B is scaled with the rest of LoRA's term.
    """
    shifts = {}
    for path, key in saved.roles.whole("bias").items():
        bias = saved.tensor(key, saved.shape(path)[0])
        base = base_weight(path, "bias")
        # A model that transformers' code runs takes no trained bias, but PEFT saves the bias of any
        # head that has LoRA. With nothing to compare it with, it counts as the base's.
        if base is None and saved.model.traced:
            continue
        if _differs(bias, base):
            shifts[path] = bias.float() - (0 if base is None else base.float())
    for path, key in saved.roles.lora_biases.items():
        term = loras[path].scale * saved.tensor(key, saved.shape(path)[0]).float()
        shifts[path] = term + shifts.get(path, 0)
    return {path: shift for path, shift in shifts.items() if shift.any()}


def _differs(vector: Tensor, base: Tensor | None) -> bool:
    return base is None or bool(differing_rows(vector[None], base[None]))


def _replaced_error(saved: SavedAdapter, path: str, key: str) -> AdapterError:
    what = "router" if path.endswith(ROUTER) else "matrix"
    advice = saved.advice.or_wrong_base(f"If it was trained: {MERGE} If not, remove it.")
    return AdapterError(
        f"{key!r} differs from this model's {what}, and only the embedding, the head, norms and "
        f"linear layers' biases can be replaced. {advice}"
    )
