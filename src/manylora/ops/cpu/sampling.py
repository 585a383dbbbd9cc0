"""The draw of `plain_sampling`, with the same noise, in a few passes over one row."""

import math

from numba import float32, int32

from manylora.ops.cpu.launch import Floats, Words
from manylora.ops.cpu.vectors import (
    LANES,
    Pointer,
    exp,
    jit,
    larger,
    largest,
    load,
    splat,
    stack,
    store,
    total,
    view,
    where_above,
)
from manylora.ops.plain_sampling import MIX_1, MIX_2, SPREAD
from manylora.ops.types import CHOICE_WORDS, KEY_HIGH, KEY_LOW, MIN_P, TEMPERATURE, TOP_K, TOP_P

_WORD = 2**32 - 1
_INFINITY_BITS = 0x7F800000
_LEAST_NOISE = -3.0  # so the likeliest token, whose x is 0, beats this


@jit
def sample(
    row: int, out: Words, logits: Floats, choices: Words, scratch: Floats, vocab: int, padded: int
) -> None:
    """`scratch` has two rows of `padded` for each of the logits'."""
    source, choice = logits + row * vocab, choices + row * CHOICE_WORDS
    x = scratch + 2 * row * padded
    store(x + (padded - LANES), LANES, splat(-math.inf))
    most, probe = splat(-math.inf), splat(0)
    for i in range(0, vocab, LANES):
        store(x + i, vocab - i, load(source + i, vocab - i))
        most = larger(load(x + i, LANES), most)
        probe += larger(splat(0), load(x + i, LANES))  # never negative, so only a NaN makes it NaN
    top = largest(most)
    if math.isnan(total(probe)) or math.isinf(top):
        out[row] = -1
    elif view(choice, float32)[TEMPERATURE] > 0:
        out[row] = _draw(x, x + padded, padded, top, choice)
    else:
        token = 0
        while x[token] != top:
            token += 1
        out[row] = token


@jit
def _draw(x: Pointer, weights: Pointer, size: int, top: float, choice: Pointer) -> int:
    reals = view(choice, float32)
    for i in range(0, size, LANES):
        store(x + i, LANES, (load(x + i, LANES) - splat(top)) / splat(reals[TEMPERATURE]))
    kth = _kth(x, size, choice[TOP_K]) if choice[TOP_K] else float32(-math.inf)
    sums = splat(0)
    for i in range(0, size, LANES):
        kept = exp(load(x + i, LANES))
        kept = kept - where_above(splat(kth), load(x + i, LANES), kept)
        store(weights + i, LANES, kept)
        sums += kept
    nucleus, least = total(sums) * reals[TOP_P], math.log(reals[MIN_P])
    ruled_out = float32(-math.inf)
    while True:
        winner = _noisiest(x, weights, size, least, ruled_out, choice)
        if reals[TOP_P] >= 1:
            return winner
        sums, ruled_out = splat(0), x[winner]
        for i in range(0, size, LANES):
            sums += where_above(load(x + i, LANES), splat(ruled_out), load(weights + i, LANES))
        if total(sums) < nucleus or total(sums) == 0:
            return winner


@jit
def _kth(x: Pointer, size: int, k: int) -> float:
    """The k-th largest of values up to 0, by bisection: their magnitudes sort as their bits do."""
    bits, low, high = stack(int32, 1), 0, _INFINITY_BITS
    while True:
        middle = (low + high) // 2
        bits[0] = middle
        bound = -view(bits, float32)[0]
        if low == high:
            return bound
        below = splat(0)
        for i in range(0, size, LANES):
            below += where_above(splat(bound), load(x + i, LANES), splat(1))
        low, high = (low, middle) if size - total(below) >= k else (middle + 1, high)


@jit
def _noisiest(
    x: Pointer, weights: Pointer, size: int, least: float, ruled_out: float, choice: Pointer
) -> int:
    winner, best, reach = 0, _LEAST_NOISE, math.exp(-_LEAST_NOISE)
    key_low, key_high = choice[KEY_LOW], choice[KEY_HIGH] & _WORD
    for token in range(size):
        bits = (token * SPREAD + key_low) & _WORD
        bits = (bits ^ bits >> 16) * MIX_1 & _WORD
        bits = (bits ^ bits >> 13 ^ key_high) * MIX_2 & _WORD
        bits = (bits ^ bits >> 16) * MIX_1 & _WORD
        uniform = ((bits >> 9) + 0.5) * 2.0**-23
        # It wins if -log(uniform) < weight * reach. 1 - uniform is less, and needs no logarithm.
        if 1 - uniform < weights[token] * reach and x[token] >= least and x[token] > ruled_out:
            noisy = x[token] - math.log(-math.log(uniform))
            if noisy > best:
                winner, best, reach = token, noisy, math.exp(-noisy)
    return winner
