"""The tables of rotary angles."""

from dataclasses import replace

import torch
from torch import Tensor

from manylora.ops.batch import Batch
from manylora.spec.plan import Limits
from manylora.spec.rope import Rope


def rotary_table(rope: Rope, length: int) -> Tensor:
    """[positions, cos or sin, pairs]. LongRoPE's second set of frequencies follows at `length`."""
    sets = torch.tensor([f for f in (rope.frequencies, rope.long_frequencies) if f])
    # In float32, as in training: at high positions the rounding of the angle shows.
    angles = (torch.arange(length).float()[:, None] * sets[:, None]).flatten(0, 1)
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude


class Angles:
    """What `Rotation` looks up. With axes, a step's own table is put together before its layers."""

    def __init__(self, rope: Rope, limits: Limits, device: torch.device) -> None:
        self._magnitude = rope.magnitude
        self.table = rotary_table(rope, limits.tokens if rope.axes else limits.length).to(device)
        self._axes = torch.tensor(rope.axes, dtype=torch.int64, device=device)
        self._frequencies = torch.tensor(rope.frequencies, device=device)
        self._rows = torch.arange(limits.tokens, dtype=torch.int32, device=device)

    def place(self, positions: Tensor, batch: Batch) -> Batch:
        """`positions` are [rows, axes]. The result looks each row up in the step's table."""
        angles = positions.index_select(1, self._axes) * self._frequencies
        self.table[: len(angles)] = torch.stack([angles.cos(), angles.sin()], 1) * self._magnitude
        return replace(batch, positions=self._rows[: len(angles)])
