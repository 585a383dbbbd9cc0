"""LoRA on routed experts, saved for each or stacked, as one `Lora` for each projection."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from manylora.adapters.canonical import Lora
from manylora.adapters.formats.config import MERGE, Config
from manylora.adapters.formats.keys import describe
from manylora.spec.errors import AdapterError
from manylora.spec.names import STACKS

_TURNED_BEFORE = (0, 19, 1)  # PEFT's version


def are_turned(stacks: Mapping[str, tuple[int, tuple[int, int]]], config: Config) -> bool:
    """Older PEFT took a stack's outputs for its inputs. Given are the widths of A, and shapes."""
    if telling := [width == shape[0] for width, shape in stacks.values() if shape[0] != shape[1]]:
        return all(telling)
    version = tuple(map(int, re.findall(r"\d{1,9}", config.peft_version or "")))
    if stacks and version < _TURNED_BEFORE:
        which = f"{config.peft_version:.20}" if version else "0.17, which wrote no peft_version,"
        raise AdapterError(
            f"{describe(min(stacks))} is square, and PEFT {which} may have saved "
            f"its factors the other way round. With that version: {MERGE}"
        )
    return False


def unstack(path: str, lora: Lora, count: int, turned: bool) -> Iterator[tuple[str, Lora]]:
    """In PEFT's A an expert's rows follow each other. In its B the experts take turns."""
    rank, (owner, _, name) = len(lora.a) // count, path.rpartition(".")
    a, b = lora.a, lora.b.unflatten(0, (rank, count)).transpose(0, 1).flatten(0, 1)
    a, b = (b, a) if turned else (a, b)
    for module, part in zip(STACKS[name], b.chunk(len(STACKS[name]), 1), strict=True):
        yield f"{owner}.{module}", Lora(a, part, lora.scale, (rank,) * count)


def gather(loras: Mapping[str, Lora], count: int) -> Iterator[tuple[str, Lora]]:
    """From single experts' terms, by their paths."""
    modules: dict[str, dict[int, Lora]] = {}
    for path, lora in loras.items():
        owner, index, module = path.rsplit(".", 2)
        modules.setdefault(f"{owner}.{module}", {})[int(index)] = lora
    for path, given in modules.items():
        each = [given[index] for index in sorted(given)]
        ranks = tuple(len(given[index].a) if index in given else 0 for index in range(count))
        a, b = _join([x.a for x in each]), _join([x.b.T for x in each], 1).T
        scale = max((x.scale for x in each), key=abs)
        if any(x.scale != scale for x in each):
            shares = [x.scale / scale for x in each for _ in range(len(x.a))]
            b = b.float() * torch.tensor(shares, device=b.device)[:, None]
        yield path, Lora(a, b, scale, ranks)


def without_idle_rows(modules: Mapping[str, Lora]) -> dict[str, Lora]:
    """Rows whose B is zero add nothing: an expert that no token reached, for one."""
    kept = {}
    shared: dict[tuple[int, ...], Tensor] = {}  # what was one A stays one
    for path, lora in modules.items():
        b = lora.b if lora.b.itemsize > 1 else lora.b.float()
        rows = b.any(1).nonzero()[:, 0].cpu()
        if len(rows) == len(b):
            kept[path] = lora
        elif len(rows):
            owners = torch.repeat_interleave(torch.tensor(lora.ranks))[rows]
            ranks = tuple(owners.bincount(minlength=len(lora.ranks)).tolist())
            a = shared.setdefault((id(lora.a), *rows.tolist()), lora.a[rows])
            kept[path] = Lora(a, b[rows], lora.scale, ranks)
    return kept


def _join(factors: list[Tensor], dim: int = 0) -> Tensor:
    alike = len({factor.dtype for factor in factors}) == 1
    return torch.cat(factors if alike else [factor.float() for factor in factors], dim)
