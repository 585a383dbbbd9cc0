"""Sampling without a sort, as one kernel in which a program makes a few passes over one row.

It draws the same tokens as `ops/reference/sampling.py`. Each token gets Gumbel noise from a hash,
and the highest noisy logit among the tokens that the filters keep is an exact sample. Top-k and
min-p become a threshold on the logits. Top-p works by rejection: a winner outside the nucleus rules
out itself and all less likely tokens, and the next best is tried.
"""

import triton
import triton.language as tl

from manylora.ops import sampling_params
from manylora.ops.cuda.kernels.common import Value

PARAM_WORDS = tl.constexpr(sampling_params.PARAM_WORDS)
TEMPERATURE = tl.constexpr(sampling_params.TEMPERATURE)
TOP_P = tl.constexpr(sampling_params.TOP_P)
MIN_P = tl.constexpr(sampling_params.MIN_P)
TOP_K = tl.constexpr(sampling_params.TOP_K)
KEY_LOW = tl.constexpr(sampling_params.KEY_LOW)
KEY_HIGH = tl.constexpr(sampling_params.KEY_HIGH)
HASH_SPREAD = tl.constexpr(sampling_params.HASH_SPREAD)
HASH_MIX_1 = tl.constexpr(sampling_params.HASH_MIX_1)
HASH_MIX_2 = tl.constexpr(sampling_params.HASH_MIX_2)
INF = tl.constexpr(float("inf"))


@triton.jit
def _load_logits(
    row: Value, start: Value, VOCAB: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[Value, Value]:
    """Return a block of token ids and their logits, which are -inf past the vocabulary."""
    ids = start + tl.arange(0, BLOCK_N)
    return ids, tl.load(row + ids, ids < VOCAB, -INF).to(tl.float32)


@triton.jit
def _load_float(params: Value, FIELD: tl.constexpr) -> Value:
    return tl.load(params + FIELD).to(tl.float32, bitcast=True)


@triton.jit
def _shift_right(bits: Value, BY: tl.constexpr) -> Value:
    """Shift an int32 as if it had no sign."""
    return (bits >> BY) & ((1 << 32 - BY) - 1)


@triton.jit
def _gumbel_noise(ids: Value, key_low: Value, key_high: Value) -> Value:
    """Hash each token id with the row's key into a uniform number, and make that Gumbel noise."""
    bits = ids * HASH_SPREAD + key_low
    bits = (bits ^ _shift_right(bits, 16)) * HASH_MIX_1
    bits = (bits ^ _shift_right(bits, 13) ^ key_high) * HASH_MIX_2
    bits = (bits ^ _shift_right(bits, 16)) * HASH_MIX_1
    uniform = (_shift_right(bits, 9).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def _max_and_argmax(scores: Value, ids: Value, VOCAB: tl.constexpr) -> tuple[Value, Value]:
    """Return the highest score, and the lowest token id that has it."""
    highest = tl.max(scores)
    return highest, tl.min(tl.where(scores == highest, ids, VOCAB))


# The first probe, 4 below the maximum, is only a guess. A probe at `low` could leave both ends
# where they are, so `high` is probed in its place.
@triton.jit
def _kth_highest(
    row: Value, k: Value, max_logit: Value, VOCAB: tl.constexpr, BLOCK_N: tl.constexpr
) -> Value:
    """Return the k-th highest logit, by bisection.

    Each pass moves one end of the interval to the logit nearest to the probe, and not just to the
    probe, so the ends meet after a few passes.
    """
    low = tl.full((), -INF, tl.float32)
    high = max_logit
    probe = max_logit - 4.0
    while low < high:
        count = tl.zeros((BLOCK_N,), tl.int32)  # of logits at or above the probe
        nearest_above = tl.full((BLOCK_N,), INF, tl.float32)
        nearest_below = tl.full((BLOCK_N,), -INF, tl.float32)
        for start in range(0, VOCAB, BLOCK_N):
            _, x = _load_logits(row, start, VOCAB, BLOCK_N)
            count += (x >= probe).to(tl.int32)
            nearest_above = tl.minimum(nearest_above, tl.where(x >= probe, x, INF))
            nearest_below = tl.maximum(nearest_below, tl.where(x < probe, x, -INF))
        if tl.sum(count) >= k:
            low = tl.min(nearest_above)
        else:
            high = tl.max(nearest_below)
        # Until there is a lower end, double the distance from the maximum. Then halve the interval.
        probe = tl.where(low == -INF, high - (max_logit - high), low * 0.5 + high * 0.5)
        probe = tl.where(probe > low, probe, high)
    return low


@triton.jit
def sample(
    logits: Value,  # [rows, VOCAB], with rows STRIDE apart
    all_params: Value,  # [rows, PARAM_WORDS], as `ops/sampling_params.py` defines them
    out: Value,  # [rows]; -1 where the logits hold a NaN or have no finite maximum
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Choose one token for each row."""
    row = logits + tl.program_id(0).to(tl.int64) * STRIDE
    row_params = all_params + tl.program_id(0) * PARAM_WORDS

    # The first pass finds the greedy token. Each lane keeps the best of the tokens that it sees.
    best_scores = tl.full((BLOCK_N,), -INF, tl.float32)
    best_ids = tl.zeros((BLOCK_N,), tl.int32)
    for start in range(0, VOCAB, BLOCK_N):
        ids, x = _load_logits(row, start, VOCAB, BLOCK_N)
        x = tl.where(x == x, x, INF)  # a NaN makes the maximum infinite, which fails the row
        best_ids = tl.where(x > best_scores, ids, best_ids)
        best_scores = tl.maximum(x, best_scores)
    max_logit, token = _max_and_argmax(best_scores, best_ids, VOCAB)
    finite = tl.abs(max_logit) < INF
    temperature = _load_float(row_params, TEMPERATURE)

    if finite & (temperature > 0):
        top_k = tl.load(row_params + TOP_K)
        top_p = _load_float(row_params, TOP_P)
        inverse_temperature = 1 / temperature
        key_low = tl.load(row_params + KEY_LOW)
        key_high = tl.load(row_params + KEY_HIGH)
        top_k_threshold = tl.full((), -INF, tl.float32)
        if top_k > 0:
            top_k_threshold = _kth_highest(row, top_k, max_logit, VOCAB, BLOCK_N)
        min_p_threshold = max_logit + temperature * tl.log(_load_float(row_params, MIN_P))
        threshold = tl.maximum(top_k_threshold, min_p_threshold)

        last_winner = tl.full((), -INF, tl.float32)  # its logit; only likelier tokens may still win
        drawing = finite  # true, as a run-time value
        while drawing:
            best_scores = tl.full((BLOCK_N,), -INF, tl.float32)
            for start in range(0, VOCAB, BLOCK_N):
                ids, x = _load_logits(row, start, VOCAB, BLOCK_N)
                noisy = (x - max_logit) * inverse_temperature
                noisy += _gumbel_noise(ids, key_low, key_high)
                wins = (x >= threshold) & (x > last_winner) & (noisy > best_scores)
                best_ids = tl.where(wins, ids, best_ids)
                best_scores = tl.where(wins, noisy, best_scores)
            _, token = _max_and_argmax(best_scores, best_ids, VOCAB)
            last_winner = tl.load(row + token).to(tl.float32)

            # The winner is outside the nucleus if likelier tokens alone make up top_p of the mass.
            drawing = (top_p < 1) & (last_winner < max_logit)
            if drawing:
                total_mass = tl.zeros((BLOCK_N,), tl.float32)
                likelier_mass = tl.zeros((BLOCK_N,), tl.float32)
                for start in range(0, VOCAB, BLOCK_N):
                    ids, x = _load_logits(row, start, VOCAB, BLOCK_N)
                    mass = tl.exp((x - max_logit) * inverse_temperature)
                    total_mass += tl.where(x >= top_k_threshold, mass, 0.0)
                    likelier_mass += tl.where(x > last_winner, mass, 0.0)
                drawing = tl.sum(likelier_mass) >= top_p * tl.sum(total_mass)
    tl.store(out + tl.program_id(0), tl.where(finite, token, -1))
