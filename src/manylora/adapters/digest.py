"""Seal LoRA factors into an `Adapter`: a private, finite copy, named after its content."""

import hashlib
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.adapters.keys import describe
from manylora.spec.errors import AdapterError

_PIECE = 4 * 2**20  # bytes that are hashed as one; changing it changes every digest
_THREADS = 8


@torch.no_grad()
def make_adapter(modules: Mapping[str, Lora], dtype: torch.dtype | None = None) -> Adapter:
    """Copy the factors, cast to `dtype` (by default the first one's), and compute the digest.

    It covers paths, shapes, scales, the type and the values, and not the order of `modules`.
    """
    if not modules:
        raise AdapterError("an adapter must change at least one module.")
    modules = dict(sorted(modules.items()))
    given = [side for lora in modules.values() for side in (lora.a, lora.b)]
    dtype = dtype or given[0].dtype
    sizes = [side.numel() for side in given]
    # One buffer makes the check and the hash a few long calls that release the GIL. It is
    # numpy's because numpy asks for huge pages, which are much quicker to touch first.
    buffer = np.empty(sum(sizes) * dtype.itemsize, np.uint8)
    weights = torch.from_numpy(buffer).view(dtype)
    copies = map(_copy, weights.split(sizes), given)
    sealed = {
        path: Lora(next(copies), next(copies), float(lora.scale)) for path, lora in modules.items()
    }
    if not _is_finite(weights):
        raise _not_finite(modules, sealed)

    layout = [(path, *lora.a.shape, *lora.b.shape, lora.scale) for path, lora in sealed.items()]
    pieces = [buffer[start : start + _PIECE].data for start in range(0, len(buffer), _PIECE)]
    with ThreadPoolExecutor(_THREADS) as pool:
        hashes = [piece.digest() for piece in pool.map(hashlib.sha256, pieces)]
    digest = hashlib.sha256(msgspec.msgpack.encode((str(dtype), layout, hashes)))
    return Adapter(digest.hexdigest(), sealed)


def _copy(flat: Tensor, side: Tensor) -> Tensor:
    # With a third dimension torch skips its 2-D transpose, which is slower on thin matrices.
    flat.view(1, *side.shape).copy_(side)
    return flat.view(side.shape)


def _is_finite(tensor: Tensor) -> bool:
    return all(math.isfinite(extreme) for extreme in torch.aminmax(tensor))  # NaN spreads to both


def _not_finite(given: Mapping[str, Lora], cast: Mapping[str, Lora]) -> AdapterError:
    name, before, after = next(
        (describe(path, name), before.double(), after)
        for path, lora in cast.items()
        for name, before, after in (
            ("lora_A", given[path].a, lora.a),
            ("lora_B", given[path].b, lora.b),
        )
        if not _is_finite(after)
    )
    if not _is_finite(before):
        return AdapterError(
            f"{name} holds NaN or infinity. Training has diverged; use an earlier checkpoint."
        )
    return AdapterError(
        f"{name} holds a value of size {before.abs().max():.3g}, which overflows "
        f"{str(after.dtype).removeprefix('torch.')}. Serve the model in a type with a wider range."
    )
