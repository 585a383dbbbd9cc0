"""The table of rotary angles."""

import torch
from torch import Tensor

from manylora.spec.rope import Rope


def rotary_table(rope: Rope, length: int) -> Tensor:
    """[positions, cos or sin, pairs]. LongRoPE's second set of frequencies follows at `length`."""
    sets = torch.tensor([f for f in (rope.frequencies, rope.long_frequencies) if f])
    # In float32, as in training: at high positions the rounding of the angle shows.
    angles = (torch.arange(length).float()[:, None] * sets[:, None]).flatten(0, 1)
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude
