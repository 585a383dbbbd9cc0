"""Parameters that an adapter saved whole. Only what differs from the base's is kept."""

from collections.abc import Callable

import torch
from torch import Tensor

from manylora.adapters.canonical import Lora
from manylora.adapters.formats.config import MERGE
from manylora.adapters.formats.keys import ENDS
from manylora.adapters.formats.saved import Saved
from manylora.spec.errors import AdapterError
from manylora.spec.names import CHOICE_BIAS, ROUTER

#: As `Checkpoint.module_weight`; None if there is none to read.
BaseWeight = Callable[[str, str], Tensor | None]

PIECE_ROWS = 2048  # at a time, so that casting a vocabulary takes little memory


def differing_rows(saved: Tensor, base: Tensor) -> Tensor:
    """A mask of the rows that are not the base's, either exactly or rounded as trainers do."""
    masks = []
    for theirs, ours in zip(saved.split(PIECE_ROWS), base.split(PIECE_ROWS), strict=True):
        differs = torch.zeros(len(ours), dtype=torch.bool)
        if theirs.dtype != ours.dtype or not torch.equal(theirs, ours):
            differs, theirs = ~differs, theirs.float()
            for held in {ours.dtype, torch.bfloat16, torch.float16}:
                differs &= (theirs != ours.to(held).float()).any(1)
        masks.append(differs)
    return torch.cat(masks)


def check_projections(saved: Saved, base_weight: BaseWeight) -> None:
    for path, key in saved.roles.whole("weight").items():
        if path in saved.sites.modules and path not in ENDS:
            matrix, base = saved.tensor(key, *saved.shape(path)), base_weight(path, "original")
            if base is not None and differing_rows(matrix, base).any():
                raise _replaced(saved, path, key)
    for path, key in saved.roles.whole(CHOICE_BIAS).items():
        bias, base = saved.tensor(key, saved.shape(path)[0]), base_weight(path, CHOICE_BIAS)
        if base is not None and _differs(bias, base):
            raise _replaced(saved, path, key)


def _replaced(saved: Saved, path: str, key: str) -> AdapterError:
    return AdapterError(
        f"{key!r} differs from this model's {'router' if path.endswith(ROUTER) else 'matrix'}, "
        "and only the embedding, the head, norms and linear layers' biases can be replaced. "
        f"If it was trained: {MERGE} If not: {saved.config.base_advice}"
    )


def own_norms(saved: Saved, base_weight: BaseWeight) -> dict[str, Tensor]:
    norms = {}
    for path, key in saved.roles.whole("weight").items():
        if norm := saved.sites.norms.get(path):
            weight = saved.tensor(key, norm.size)
            if _differs(weight, base_weight(path, "weight")):
                norms[path] = weight.float() + saved.model.norm_offset
    return norms


def bias_shifts(saved: Saved, loras: dict[str, Lora], base_weight: BaseWeight) -> dict[str, Tensor]:
    """A saved bias replaces the base's, and LoRA's own is scaled with the rest of its term."""
    shifts = {}
    for path, key in saved.roles.whole("bias").items():
        bias, base = saved.tensor(key, saved.shape(path)[0]), base_weight(path, "bias")
        if _differs(bias, base):
            shifts[path] = bias.float() - (0 if base is None else base.float())
    for path, key in saved.roles.lora_biases.items():
        term = loras[path].scale * saved.tensor(key, saved.shape(path)[0]).float()
        shifts[path] = term + shifts.get(path, 0)
    return {path: shift for path, shift in shifts.items() if shift.any()}


def _differs(vector: Tensor, base: Tensor | None) -> bool:
    return base is None or bool(differing_rows(vector[None], base[None]))
