"""Sampling without a sort, in plain torch.

Each token gets Gumbel noise from a hash of the row's key and the token's id. The token with the
highest noisy logit among those that the filters keep is then an exact sample. Top-p is applied by
rejection: a winner that lies outside the nucleus rules out itself and all less likely tokens.
"""

import torch
from torch import Tensor

from manylora.ops.types import KEY_HIGH, KEY_LOW, MIN_P, TEMPERATURE, TOP_K, TOP_P

# Odd multipliers that spread bits well: the golden ratio's, and MurmurHash3's two. As int32.
SPREAD, MIX_1, MIX_2 = 0x9E3779B1 - 2**32, 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32


def sample(logits: Tensor, choices: Tensor) -> Tensor:
    top, tokens = logits.max(1)
    random = (choices.view(torch.float32)[:, TEMPERATURE] > 0) & top.isfinite()
    if random.any():
        tokens[random] = _draw(logits[random].float(), choices[random])
    return tokens.where(top.isfinite(), -1).int()


def _draw(logits: Tensor, choices: Tensor) -> Tensor:
    reals = choices.view(torch.float32)[:, :, None]
    x = (logits - logits.amax(1, keepdim=True)) / reals[:, TEMPERATURE]
    if most := int(choices[:, TOP_K].max()):
        k = choices[:, TOP_K, None].long()
        kth = x.topk(most).values.gather(1, (k - 1).clamp(0))
        x = x.masked_fill((x < kth) & (k > 0), -torch.inf)
    weights = x.exp()
    nucleus = weights.sum(1, keepdim=True) * reals[:, TOP_P]
    noisy = (x + _gumbel(choices, x.shape[1])).masked_fill(x < reals[:, MIN_P].log(), -torch.inf)
    while True:
        winner = noisy.argmax(1, keepdim=True)
        likelier = x > x.gather(1, winner)
        mass = (weights * likelier).sum(1, keepdim=True)
        outside = (mass >= nucleus) & (mass > 0) & (reals[:, TOP_P] < 1)
        if not outside.any():
            return winner[:, 0]
        noisy.masked_fill_(outside & ~likelier, -torch.inf)


def _gumbel(choices: Tensor, vocab: int) -> Tensor:
    def shifted(bits: Tensor, by: int) -> Tensor:
        return (bits >> by) & ((1 << 32 - by) - 1)

    ids = torch.arange(vocab, dtype=torch.int32, device=choices.device)
    bits = ids * SPREAD + choices[:, KEY_LOW, None]
    bits = (bits ^ shifted(bits, 16)) * MIX_1
    bits = (bits ^ shifted(bits, 13) ^ choices[:, KEY_HIGH, None]) * MIX_2
    bits = (bits ^ shifted(bits, 16)) * MIX_1
    uniform = (shifted(bits, 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()
