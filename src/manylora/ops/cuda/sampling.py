"""The sampler of `plain_sampling` as one kernel: a program makes a few passes over one row."""

import triton
import triton.language as tl

from manylora.ops import plain_sampling, types
from manylora.ops.cuda.common import Value

TEMPERATURE, TOP_P = tl.constexpr(types.TEMPERATURE), tl.constexpr(types.TOP_P)
MIN_P, TOP_K = tl.constexpr(types.MIN_P), tl.constexpr(types.TOP_K)
KEY_LOW, KEY_HIGH = tl.constexpr(types.KEY_LOW), tl.constexpr(types.KEY_HIGH)
CHOICE_WORDS, SPREAD = tl.constexpr(types.CHOICE_WORDS), tl.constexpr(plain_sampling.SPREAD)
MIX_1, MIX_2 = tl.constexpr(plain_sampling.MIX_1), tl.constexpr(plain_sampling.MIX_2)
INF = tl.constexpr(float("inf"))


@triton.jit
def _block(row: Value, start: Value, V: tl.constexpr, BN: tl.constexpr) -> tuple[Value, Value]:
    ids = start + tl.arange(0, BN)
    return ids, tl.load(row + ids, ids < V, -INF).to(tl.float32)


@triton.jit
def _real(choice: Value, FIELD: tl.constexpr) -> Value:
    return tl.load(choice + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _shifted(bits: Value, BY: tl.constexpr) -> Value:
    return (bits >> BY) & ((1 << 32 - BY) - 1)


@triton.jit
def _gumbel(ids: Value, key_low: Value, key_high: Value) -> Value:
    bits = ids * SPREAD + key_low
    bits = (bits ^ _shifted(bits, 16)) * MIX_1
    bits = (bits ^ _shifted(bits, 13) ^ key_high) * MIX_2
    bits = (bits ^ _shifted(bits, 16)) * MIX_1
    return -tl.log(-tl.log((_shifted(bits, 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _best(scores: Value, ids: Value, V: tl.constexpr) -> tuple[Value, Value]:
    top = tl.max(scores)
    return top, tl.min(tl.where(scores == top, ids, V))


@triton.jit
def _kth(row: Value, k: Value, top: Value, V: tl.constexpr, BN: tl.constexpr) -> Value:
    """The k-th highest logit, by bisection. Both ends snap to logits, which ends it early."""
    low, high, probe = tl.full((), -INF, tl.float32), top, top - 4.0
    while low < high:
        count = tl.zeros((BN,), tl.int32)
        above, below = tl.full((BN,), INF, tl.float32), tl.full((BN,), -INF, tl.float32)
        for start in range(0, V, BN):
            _, x = _block(row, start, V, BN)
            count += (x >= probe).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= probe, x, INF))
            below = tl.maximum(below, tl.where(x < probe, x, -INF))
        if tl.sum(count) >= k:
            low = tl.min(above)
        else:
            high = tl.max(below)
        probe = tl.where(low == -INF, high - (top - high), low * 0.5 + high * 0.5)
        probe = tl.where(probe > low, probe, high)
    return low


@triton.jit
def sample(
    logits: Value, choices: Value, out: Value,
    V: tl.constexpr, STRIDE: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    row = logits + tl.program_id(0).to(tl.int64) * STRIDE
    choice = choices + tl.program_id(0) * CHOICE_WORDS
    scores, places = tl.full((BN,), -INF, tl.float32), tl.zeros((BN,), tl.int32)
    for start in range(0, V, BN):
        ids, x = _block(row, start, V, BN)
        x = tl.where(x == x, x, INF)
        places, scores = tl.where(x > scores, ids, places), tl.maximum(x, scores)
    top, token = _best(scores, places, V)
    finite, temperature = tl.abs(top) < INF, _real(choice, TEMPERATURE)

    if finite & (temperature > 0):
        k, top_p, heat = tl.load(choice + TOP_K), _real(choice, TOP_P), 1 / temperature
        key_low, key_high = tl.load(choice + KEY_LOW), tl.load(choice + KEY_HIGH)
        kth = tl.full((), -INF, tl.float32)
        if k > 0:
            kth = _kth(row, k, top, V, BN)
        least = tl.maximum(kth, top + temperature * tl.log(_real(choice, MIN_P)))
        rejected, drawing = tl.full((), -INF, tl.float32), finite
        while drawing:
            scores = tl.full((BN,), -INF, tl.float32)
            for start in range(0, V, BN):
                ids, x = _block(row, start, V, BN)
                noisy = (x - top) * heat + _gumbel(ids, key_low, key_high)
                wins = (x >= least) & (x > rejected) & (noisy > scores)
                places, scores = tl.where(wins, ids, places), tl.where(wins, noisy, scores)
            _, token = _best(scores, places, V)
            rejected = tl.load(row + token).to(tl.float32)
            drawing = (top_p < 1) & (rejected < top)
            if drawing:
                whole, likelier = tl.zeros((BN,), tl.float32), tl.zeros((BN,), tl.float32)
                for start in range(0, V, BN):
                    ids, x = _block(row, start, V, BN)
                    weight = tl.exp((x - top) * heat)
                    whole += tl.where(x >= kth, weight, 0.0)
                    likelier += tl.where(x > rejected, weight, 0.0)
                drawing = tl.sum(likelier) >= top_p * tl.sum(whole)
    tl.store(out + tl.program_id(0), tl.where(finite, token, -1))
