"""PiSSA and OLoRA train on `W - B₀ A₀`. Appending `-B₀ A₀` to the adapter lets it run on `W`."""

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

logger = logging.getLogger("manylora")


def on_whole_base(lora: Lora, weight: Tensor, method: str) -> Lora:
    """Plain LoRA of twice the rank."""
    a, b = _cached(weight, method, min(len(lora.a), *weight.shape))
    if method == "pissa":  # OLoRA removes its part times the scale, and PiSSA as it is
        b = b / lora.scale
    return Lora(torch.cat([lora.a.float(), a]), torch.cat([lora.b.float(), -b]), lora.scale)


def _removed(weight: Tensor, method: str, rank: int) -> tuple[Tensor, Tensor]:
    """A₀ and B₀ᵀ. Both methods remove the projection of `W` on `rank` orthonormal vectors."""
    if method == "olora":  # the first columns of Q depend only on the first columns of W
        basis = torch.linalg.qr(weight[:, :rank].double()).Q.T.float()
        return basis @ weight.float(), basis
    # Eigenvectors on the short side come several times sooner than an SVD. The product squares
    # the condition number, hence float64.
    tall = len(weight) > weight.shape[1]
    wide = (weight.T if tall else weight).double()
    basis = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -rank:].T
    long = basis @ wide
    root = long.norm(dim=1, keepdim=True).sqrt().clamp_min(1e-30)  # like sizes suit 16-bit types
    short, long = (basis * root).float(), (long / root).float()
    return (short, long) if tall else (long, short)


def _cached(weight: Tensor, method: str, rank: int) -> tuple[Tensor, Tensor]:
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
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with (draft := Path(folder, path.name)).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
