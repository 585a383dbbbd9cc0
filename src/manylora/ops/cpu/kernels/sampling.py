"""Sampling without a sort, in a few passes over one row of logits.

It draws the same tokens as `ops/reference/sampling.py`. Each token gets Gumbel noise from a hash,
and the highest noisy logit among the tokens that the filters keep is an exact sample. Top-p works
by rejection: a winner outside the nucleus rules out itself and all less likely tokens.

Arguments are raw pointers, and `load` and `store` move a SIMD vector of up to LANES elements.
`where_above(a, b, v)` is v in the lanes where a > b, and 0 elsewhere.
"""

import math

from numba import float32, int32

from manylora.ops.cpu.kernels.arguments import Floats, Words
from manylora.ops.cpu.kernels.vectors import (
    LANES,
    Pointer,
    cast_pointer,
    exp,
    jit,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    stack_array,
    store,
    where_above,
)
from manylora.ops.sampling_params import (
    HASH_MIX_1,
    HASH_MIX_2,
    HASH_SPREAD,
    KEY_HIGH,
    KEY_LOW,
    MIN_P,
    PARAM_WORDS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)

_LOW_32_BITS = 2**32 - 1
_INFINITY_BITS = 0x7F800000
_BELOW_ALL_NOISE = -3.0  # so the likeliest token, whose scaled logit is 0, always scores above this


@jit
def sample(
    row: int,
    out: Words,  # [rows]; -1 where the logits hold a NaN or have no finite maximum
    logits: Floats,  # [rows, vocab]
    params: Words,  # [rows, PARAM_WORDS], as `ops/sampling_params.py` defines them
    scratch: Floats,  # [rows, 2, padded_vocab]
    vocab: int,
    padded_vocab: int,  # a multiple of LANES
) -> None:
    """Choose one row's token."""
    row_logits = logits + row * vocab
    row_params = params + row * PARAM_WORDS
    x = scratch + 2 * row * padded_vocab  # a copy of the logits, padded with -inf
    store(x + (padded_vocab - LANES), LANES, splat(-math.inf))
    maxima = splat(-math.inf)
    nan_probe = splat(0)  # Its terms are never negative, so only a NaN among them makes it NaN.
    for i in range(0, vocab, LANES):
        store(x + i, vocab - i, load(row_logits + i, vocab - i))
        maxima = maximum(load(x + i, LANES), maxima)
        nan_probe += maximum(splat(0), load(x + i, LANES))
    max_logit = reduce_max(maxima)

    if math.isnan(reduce_sum(nan_probe)) or math.isinf(max_logit):
        out[row] = -1
    elif cast_pointer(row_params, float32)[TEMPERATURE] > 0:
        out[row] = _draw(x, x + padded_vocab, padded_vocab, max_logit, row_params)
    else:
        token = 0
        while x[token] != max_logit:
            token += 1
        out[row] = token


@jit
def _draw(x: Pointer, mass: Pointer, size: int, max_logit: float, params: Pointer) -> int:
    """Sample a token from the logits x, which are overwritten. `mass` is scratch of their size."""
    floats = cast_pointer(params, float32)
    for i in range(0, size, LANES):
        store(x + i, LANES, (load(x + i, LANES) - splat(max_logit)) / splat(floats[TEMPERATURE]))
    top_k_threshold = _kth_highest(x, size, params[TOP_K]) if params[TOP_K] else float32(-math.inf)
    sums = splat(0)
    for i in range(0, size, LANES):
        kept = exp(load(x + i, LANES))
        kept = kept - where_above(splat(top_k_threshold), load(x + i, LANES), kept)
        store(mass + i, LANES, kept)  # 0 outside the top k
        sums += kept
    nucleus_mass = reduce_sum(sums) * floats[TOP_P]
    min_p_threshold = math.log(floats[MIN_P])

    rejected = float32(-math.inf)  # only tokens with a higher logit may still win
    while True:
        winner = _noisy_argmax(x, mass, size, min_p_threshold, rejected, params)
        if floats[TOP_P] >= 1:
            return winner
        rejected = x[winner]
        sums = splat(0)
        for i in range(0, size, LANES):
            sums += where_above(load(x + i, LANES), splat(rejected), load(mass + i, LANES))
        likelier_mass = reduce_sum(sums)
        # The likeliest token is always accepted, so that the loop ends even if top_p is 0.
        if likelier_mass < nucleus_mass or likelier_mass == 0:
            return winner


@jit
def _kth_highest(x: Pointer, size: int, k: int) -> float:
    """Return the k-th highest of values that are at most 0.

    It bisects on the bits of the value's magnitude, since floats sort as their bits do.
    """
    bits = stack_array(int32, 1)
    low = 0
    high = _INFINITY_BITS
    while True:
        middle = (low + high) // 2
        bits[0] = middle
        bound = -cast_pointer(bits, float32)[0]
        if low == high:
            return bound
        below = splat(0)
        for i in range(0, size, LANES):
            below += where_above(splat(bound), load(x + i, LANES), splat(1))
        if size - reduce_sum(below) >= k:
            high = middle
        else:
            low = middle + 1


@jit
def _noisy_argmax(
    x: Pointer, mass: Pointer, size: int, threshold: float, rejected: float, params: Pointer
) -> int:
    """Return the token with the highest x + Gumbel noise.

    Only tokens count whose `mass` is not 0, and whose x is at least `threshold` and above
    `rejected`.
    """
    winner = 0
    best = _BELOW_ALL_NOISE
    exp_minus_best = math.exp(-_BELOW_ALL_NOISE)
    key_low = params[KEY_LOW]
    key_high = params[KEY_HIGH] & _LOW_32_BITS
    for token in range(size):
        bits = (token * HASH_SPREAD + key_low) & _LOW_32_BITS
        bits = (bits ^ bits >> 16) * HASH_MIX_1 & _LOW_32_BITS
        bits = (bits ^ bits >> 13 ^ key_high) * HASH_MIX_2 & _LOW_32_BITS
        bits = (bits ^ bits >> 16) * HASH_MIX_1 & _LOW_32_BITS
        uniform = ((bits >> 9) + 0.5) * 2.0**-23
        # The token wins if -log(uniform) < mass * exp(-best). 1 - uniform is a lower bound of the
        # left side that needs no logarithm, and it rules out nearly all tokens.
        may_win = 1 - uniform < mass[token] * exp_minus_best
        if may_win and x[token] >= threshold and x[token] > rejected:
            noisy = x[token] - math.log(-math.log(uniform))
            if noisy > best:
                winner = token
                best = noisy
                exp_minus_best = math.exp(-noisy)
    return winner
