"""All that lies between the QKV projection and attention: QK norm, RoPE and the cache write.

Arguments are raw pointers. `load(p, n)` and `store(p, n, v)` move a SIMD vector of at most n
elements.
"""

from manylora.ops.cpu.kernels.arguments import Floats, Items, Words
from manylora.ops.cpu.kernels.norms import rms_norm
from manylora.ops.cpu.kernels.vectors import LANES, Pointer, jit, load, store
from manylora.spec.cache import BLOCK_TOKENS


@jit
def rotate_store(
    row: int,
    queries: Floats,  # output: [rows, heads, dim]
    qkv: Floats,  # [rows, heads + planes * kv_heads, dim]; overwritten
    cos_sin: Floats,  # [positions, cos or sin, pairs]
    positions: Words,  # [rows]
    norms: Floats,  # [normed_slices, dim], the weights of an RMSNorm of each head
    pool: Items,  # all pages of the KV cache
    slot_mapping: Words,  # [rows], page * BLOCK_TOKENS + offset; -1 for padding
    layer_offset: int,  # where in a page this layer's [kv_heads, planes, BLOCK_TOKENS, dim] starts
    page_stride: int,
    heads: int,
    kv_heads: int,  # 0 in a layer that reads another's cache
    planes: int,  # 2 for key and value; 1 with MLA, whose key is its value too
    dim: int,
    pairs: int,  # of dimensions that RoPE turns
    interleaved: int,  # whether a pair is dimensions 2i and 2i + 1, or else i and i + pairs
    normed_slices: int,  # how many of q, k and v, in that order, are normed
    eps: float,
) -> None:
    """Norm and rotate one row's queries and keys, and store its queries, keys and values."""
    angles = cos_sin + positions[row] * 2 * pairs
    slot = slot_mapping[row]
    cache = pool + (slot // BLOCK_TOKENS * page_stride + layer_offset + slot % BLOCK_TOKENS * dim)
    all_heads = heads + planes * kv_heads
    for head in range(all_heads):
        x = qkv + (row * all_heads + head) * dim
        is_query = head < heads
        slice_index = 0 if is_query else 1 + (head - heads) // kv_heads
        if slice_index < normed_slices:
            rms_norm(x, x, norms + slice_index * dim, dim, eps)
        if slice_index < 2:  # a query or a key
            _rotate(x, angles, pairs, interleaved)
        if is_query:
            _copy(queries + (row * heads + head) * dim, x, dim)
        elif slot >= 0:
            plane, kv_head = divmod(head - heads, kv_heads)
            _copy(cache + (planes * kv_head + plane) * BLOCK_TOKENS * dim, x, dim)


@jit
def _rotate(x: Pointer, angles: Pointer, pairs: int, interleaved: int) -> None:
    """Apply RoPE to one head in place. `angles` is [cos or sin, pairs]."""
    if interleaved:
        for i in range(pairs):
            even = x[2 * i]
            odd = x[2 * i + 1]
            cos = angles[i]
            sin = angles[pairs + i]
            x[2 * i] = even * cos - odd * sin
            x[2 * i + 1] = odd * cos + even * sin
        return
    for i in range(0, pairs, LANES):
        left = pairs - i
        first = load(x + i, left)
        second = load(x + (pairs + i), left)
        cosines = load(angles + i, left)
        sines = load(angles + (pairs + i), left)
        store(x + i, left, first * cosines - second * sines)
        store(x + (pairs + i), left, second * cosines + first * sines)


@jit
def _copy(out: Pointer, x: Pointer, width: int) -> None:
    """Copy a head, converting it to the type of `out`."""
    for i in range(0, width, LANES):
        store(out + i, width - i, load(x + i, width - i))
