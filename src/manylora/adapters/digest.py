"""Seal an `Adapter`: a private, finite copy in one buffer, named after its content."""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora, Rows
from manylora.adapters.formats.keys import describe
from manylora.adapters.pacing import paced
from manylora.spec.errors import AdapterError
from manylora.spec.pages import ceil_div

_PIECE = 4 * 2**20  # bytes that are hashed as one; changing it changes every digest
_THREADS = 8
#: The most values that torch works on without its own threads. Those are slower than ours on small
#: tensors, and take every core from the streams while they wait for more.
_GRAIN = 2**15
_CALL = 48  # pieces of that size that a thread copies in one call


def seal(draft: Adapter, dtype: torch.dtype) -> Adapter:
    """Copy and cast the tensors, which may be of any type and anywhere, and compute the digest.

    It covers every field but the draft's own digest, and not the order of their keys.
    """
    modules, rows = sorted(draft.modules.items()), sorted(draft.rows.items())
    vectors = [sorted(each.items()) for each in (draft.gains, draft.shifts, draft.norms)]
    distinct = {id(each): each for _, each in rows}  # tied ends have one
    firsts: dict[int | str, str] = {}  # stacked experts have one A for gate_proj and up_proj
    owners = {p: firsts.setdefault(id(x.a) if x.ranks else p, p) for p, x in modules}
    factors = [side for p, x in modules for side in (x.a, x.b)[owners[p] != p :]]
    groups = [  # the types of four bytes come first, so all are aligned with no gaps to hash
        (torch.int32, [each.ids for each in distinct.values()]),
        (torch.float32, [vector for each in vectors for _, vector in each]),
        (dtype, [each.values for each in distinct.values()] + factors),
    ]
    # One buffer makes the check and the hash a few long calls that release the GIL. It is
    # numpy's because numpy asks for huge pages, which are much quicker to touch first.
    sizes = [kind.itemsize * sum(t.numel() for t in given) for kind, given in groups]
    buffer = np.empty(sum(sizes), np.uint8)
    parts = torch.from_numpy(buffer).split(sizes)
    flats = [part.view(kind) for part, (kind, _) in zip(parts, groups, strict=True)]
    with ThreadPoolExecutor(_THREADS) as pool:
        ids, floats, matrices = (
            iter(_copy(flat, given, pool)) for flat, (_, given) in zip(flats, groups, strict=True)
        )
        pieces = [buffer[start : start + _PIECE].data for start in range(0, len(buffer), _PIECE)]
        hashed = pool.map(hashlib.sha256, pieces)
        finite = all(pool.map(_is_finite, [x for f in flats[1:] for x in f.split(_PIECE // 4)]))
        hashes = [piece.digest() for piece in hashed]
    copies = {key: Rows(next(ids), next(matrices)) for key in distinct}
    gains, shifts, norms = ({path: next(floats) for path, _ in each} for each in vectors)
    loras: dict[str, Lora] = {}
    for path, lora in modules:
        a = next(matrices) if owners[path] == path else loras[owners[path]].a
        loras[path] = Lora(a, next(matrices), float(lora.scale), lora.ranks)
    sealed = replace(
        draft,
        modules=loras,
        gains=gains,
        shifts=shifts,
        norms=norms,
        rows={path: copies[id(each)] for path, each in rows},
    )
    if not finite:
        raise _not_finite(draft, sealed)

    layout = [(path, role, tuple(tensor.shape)) for path, role, tensor in _named(sealed)]
    scales = [(x.scale, *x.ranks, *{owners[p]} - {p}) for p, x in loras.items()]
    text = [(name, hashlib.sha256(draft.text[name]).digest()) for name in sorted(draft.text)]
    content = str(dtype), layout, scales, hashes, draft.vocab, draft.invocation, text
    return replace(sealed, digest=hashlib.sha256(msgspec.msgpack.encode(content)).hexdigest())


def _copy(flat: Tensor, given: list[Tensor], pool: ThreadPoolExecutor) -> list[Tensor]:
    """A thread gets many pieces in one call, which frees the GIL once, while more are cut."""
    copies: list[Tensor] = []
    rooms: list[Tensor] = []
    values: list[Tensor] = []
    calls = []
    for part, tensor in zip(flat.split([t.numel() for t in given]), paced(given), strict=True):
        copies.append(room := part.view(tensor.shape))
        count = ceil_div(max(part.numel(), 1), _GRAIN) if tensor.is_cpu else 1
        # With a third dimension torch skips its 2-D transpose, which is slower on thin matrices.
        dim = 1 + max(range(tensor.ndim), key=tensor.stride)
        length = max(tensor.shape[dim - 1], 1)
        count = ceil_div(length, max(length // count, 1))
        rooms += room[None].chunk(count, dim)
        values += tensor.detach()[None].chunk(count, dim)
        while rooms[_CALL:] or (rooms and len(copies) == len(given)):
            calls.append(pool.submit(torch._foreach_copy_, rooms[:_CALL], values[:_CALL]))
            del rooms[:_CALL], values[:_CALL]
    for call in calls:
        call.result()
    return copies


def _named(adapter: Adapter) -> Iterator[tuple[str, str, Tensor]]:
    """Each tensor of floats, with its module and PEFT's name for what it came from."""
    for path, lora in adapter.modules.items():
        yield from ((path, "lora_A", lora.a), (path, "lora_B", lora.b))
    yield from ((path, "lora_magnitude_vector", gain) for path, gain in adapter.gains.items())
    yield from ((path, "bias", shift) for path, shift in adapter.shifts.items())
    yield from ((path, "weight", weight) for path, weight in adapter.norms.items())
    yield from ((path, "weight", rows.values) for path, rows in adapter.rows.items())


def _is_finite(tensor: Tensor) -> bool:
    """Whether no value has all the bits of infinity, as NaN does too."""
    kind = getattr(torch, f"int{8 * tensor.itemsize}")
    infinity = torch.tensor(math.inf, dtype=tensor.dtype).view(kind).item()
    return bool((tensor.view(kind).numpy() & infinity).max(initial=0) < infinity)


def _not_finite(given: Adapter, cast: Adapter) -> AdapterError:
    path, role, after = next(each for each in _named(cast) if not _is_finite(each[2]))
    before = next(t for *name, t in _named(given) if name == [path, role]).detach().double()
    if not before.isfinite().all():
        return AdapterError(
            f"{describe(path, role)} holds NaN or infinity. Training has diverged; use an earlier "
            "checkpoint."
        )
    return AdapterError(
        f"{describe(path, role)} holds a value of size {before.abs().max():.3g}, which overflows "
        f"{str(after.dtype).removeprefix('torch.')}. Serve the model in a type with a wider range."
    )
