"""Sampling without a sort, in plain torch.

Each token gets Gumbel noise from a hash of the row's key and the token's id. The token with the
highest noisy logit among those that the filters keep is then an exact sample. Top-p is applied by
rejection: a winner that lies outside the nucleus rules out itself and all less likely tokens.
"""

import torch
from torch import Tensor

from manylora.ops.interfaces import SamplingOps
from manylora.ops.sampling_params import (
    HASH_MIX_1,
    HASH_MIX_2,
    HASH_SPREAD,
    KEY_HIGH,
    KEY_LOW,
    MIN_P,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)


class ReferenceSampling(SamplingOps):
    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        """Choose a token for each row, or -1 where its highest logit is NaN or infinite."""
        max_logits, tokens = logits.max(1)
        finite = max_logits.isfinite()
        random = finite & (params.view(torch.float32)[:, TEMPERATURE] > 0)
        if random.any():
            tokens[random] = _draw(logits[random].float(), params[random])
        return tokens.where(finite, -1).int()


def _draw(logits: Tensor, params: Tensor) -> Tensor:
    """Sample a token for each row. All rows have a temperature above 0 and a finite maximum."""
    floats = params.view(torch.float32)
    temperature = floats[:, TEMPERATURE, None]  # [rows, 1]
    top_p = floats[:, TOP_P, None]
    min_p = floats[:, MIN_P, None]
    top_k = params[:, TOP_K, None].long()

    x = (logits - logits.amax(1, keepdim=True)) / temperature
    largest_k = int(top_k.max())
    if largest_k:
        kth_highest = x.topk(largest_k).values.gather(1, (top_k - 1).clamp(0))
        x = x.masked_fill((x < kth_highest) & (top_k > 0), -torch.inf)
    mass = x.exp()
    nucleus_mass = mass.sum(1, keepdim=True) * top_p
    noisy = (x + _gumbel_noise(params, x.shape[1])).masked_fill(x < min_p.log(), -torch.inf)
    while True:
        winner = noisy.argmax(1, keepdim=True)
        likelier = x > x.gather(1, winner)
        likelier_mass = (mass * likelier).sum(1, keepdim=True)
        # The likeliest token is always in the nucleus, even at a top-p of 0.
        outside = (likelier_mass >= nucleus_mass) & (likelier_mass > 0) & (top_p < 1)
        if not outside.any():
            return winner[:, 0]
        noisy.masked_fill_(outside & ~likelier, -torch.inf)


def _gumbel_noise(params: Tensor, vocab: int) -> Tensor:
    """Hash each token id with each row's key into Gumbel noise: [rows, vocab]."""
    ids = torch.arange(vocab, dtype=torch.int32, device=params.device)
    bits = ids * HASH_SPREAD + params[:, KEY_LOW, None]
    bits = (bits ^ _shift_right(bits, 16)) * HASH_MIX_1
    bits = (bits ^ _shift_right(bits, 13) ^ params[:, KEY_HIGH, None]) * HASH_MIX_2
    bits = (bits ^ _shift_right(bits, 16)) * HASH_MIX_1
    uniform = (_shift_right(bits, 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def _shift_right(bits: Tensor, by: int) -> Tensor:
    """Shift int32 values as if they had no sign."""
    return (bits >> by) & ((1 << 32 - by) - 1)
