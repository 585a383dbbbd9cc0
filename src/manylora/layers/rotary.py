"""The tables of cosines and sines that the rotary op looks each row's position up in."""

from dataclasses import replace

import torch
from torch import Tensor

from manylora.ops.batch import Batch
from manylora.spec.model.rope import Rope
from manylora.spec.plan import Limits


def rotary_table(rope: Rope, length: int) -> Tensor:
    """[positions, cos or sin, pairs]. LongRoPE's second set of frequencies follows at `length`."""
    frequency_sets = [rope.frequencies]
    if rope.long_frequencies:
        frequency_sets.append(rope.long_frequencies)
    # This is float32, as in training. At high positions the rounding of the angle shows.
    positions = torch.arange(length).float()
    angles = positions[:, None] * torch.tensor(frequency_sets)[:, None]  # [sets, length, pairs]
    return _cos_and_sin(angles.flatten(0, 1), rope.magnitude)


class RotaryTable:
    """One table, shared by all layers with the same `Rope`.

    With M-RoPE a token has three positions, so no fixed table will do. The table then has one row
    for each row of a step, and `fill_for_step` computes it before the layers run.
    """

    def __init__(self, rope: Rope, limits: Limits, device: torch.device) -> None:
        rows = limits.tokens if rope.axes else limits.length
        self.values = rotary_table(rope, rows).to(device)
        self.query_scales: Tensor | None = None  # [positions]
        if rope.query_growth:  # Queries are scaled up with the logarithm of their position.
            periods = torch.arange(rows, device=device) // rope.query_period
            self.query_scales = 1 + rope.query_growth * torch.log1p(periods.float())
        self._magnitude = rope.magnitude
        self._axes = torch.tensor(rope.axes, dtype=torch.int64, device=device)  # of each pair
        self._frequencies = torch.tensor(rope.frequencies, device=device)  # [pairs]
        self._row_numbers = torch.arange(limits.tokens, dtype=torch.int32, device=device)

    def fill_for_step(self, positions: Tensor, batch: Batch) -> Batch:
        """Take M-RoPE's positions, [rows, 3]. Returns a batch in which row i looks up entry i."""
        rows = len(positions)
        angles = positions.index_select(1, self._axes) * self._frequencies  # [rows, pairs]
        self.values[:rows] = _cos_and_sin(angles, self._magnitude)
        return replace(batch, positions=self._row_numbers[:rows])


def _cos_and_sin(angles: Tensor, magnitude: float) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], 1) * magnitude
