"""Makes PiSSA and OLoRA adapters run on the unchanged base model.

These methods take a low-rank part `B₀ A₀` out of each weight `W`, and train on the *residual*
`W - B₀ A₀`. That part follows from `W` alone, so it can be found again and appended to the adapter
with a minus sign.
"""

import hashlib
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from manylora.adapters.canonical import Lora
from manylora.spec.errors import AdapterError

logger = logging.getLogger("manylora")


def on_whole_base(lora: Lora, weight: Tensor, method: str) -> Lora:
    """Return plain LoRA of twice the rank, which gives on `weight` what `lora` did in training."""
    if method == "pissa" and lora.scale == 0:
        raise AdapterError(
            "PiSSA divides by lora_alpha, which is 0 for a module. "
            "Set lora_alpha and alpha_pattern to the values that the adapter was trained with."
        )
    rank = min(len(lora.a), *weight.shape)
    a, b = _cached(weight, method, rank)
    if method == "pissa":  # OLoRA removes the scale times B₀ A₀, and PiSSA just B₀ A₀
        b = b / lora.scale
    return Lora(torch.cat([lora.a.float(), a]), torch.cat([lora.b.float(), -b]), lora.scale)


def _removed(weight: Tensor, method: str, rank: int) -> tuple[Tensor, Tensor]:
    """Return A₀ and B₀ᵀ. Both methods remove `W`'s projection on `rank` orthonormal vectors."""
    if method == "olora":
        # In W = Q R, the first columns of Q depend only on the first columns of W.
        basis = torch.linalg.qr(weight[:, :rank].double()).Q.T.float()
        return basis @ weight.float(), basis
    # PiSSA takes the top singular vectors. Eigenvectors on the short side give those several
    # times sooner than an SVD. Their product squares the condition number, hence float64.
    tall = len(weight) > weight.shape[1]
    wide = (weight.T if tall else weight).double()  # [short, long]
    basis = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -rank:].T  # [rank, short]
    projected = basis @ wide  # [rank, long]
    # Each factor gets the root of the singular values, since like sizes suit 16-bit types.
    root = projected.norm(dim=1, keepdim=True).sqrt().clamp_min(1e-30)
    short = (basis * root).float()
    long = (projected / root).float()
    return (short, long) if tall else (long, short)


def _cached(weight: Tensor, method: str, rank: int) -> tuple[Tensor, Tensor]:
    """`_removed`, through a cache on disk that goes by the weight's content."""
    content = hashlib.sha256(f"{weight.dtype} {list(weight.shape)}".encode())
    content.update(weight.contiguous().view(torch.uint8).numpy().data)
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(home, "manylora", method, f"{content.hexdigest()}-{rank}.safetensors")
    with suppress(OSError, SafetensorError, KeyError):  # a damaged entry is written anew
        kept = load(path.read_bytes())
        if (kept["a"].shape, kept["b"].shape) == ((rank, weight.shape[1]), (rank, len(weight))):
            return kept["a"], kept["b"]
    a, b = _removed(weight, method, rank)
    try:
        _write(path, save({"a": a.contiguous(), "b": b.contiguous()}))
    except OSError as error:
        logger.warning("cannot cache a %s decomposition: %s", method, error)
    return a, b


def _write(path: Path, content: bytes) -> None:
    """Write atomically, since other processes share the cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
