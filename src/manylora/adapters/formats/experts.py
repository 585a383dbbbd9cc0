"""Turns LoRA on routed experts into one `Lora` for each projection of a layer.

A `Lora`, or *term*, holds A and the transpose of B, so both have one *rank row* for each unit of
rank. The experts' rank rows follow each other, and `ranks` says how many each expert has. A *stack*
is one parameter of the base model with a matrix for each expert. Trainers save LoRA on experts in
three ways:

- *apart*: a module for each expert, as `experts.3.up_proj` or `experts.3.gate_up_proj`
- *batched*: 3-D factors, with one matrix for each expert, as Tinker and MLX do
- *stacked*: PEFT's 2-D factors for a whole stack, as `experts.gate_up_proj`
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from manylora.adapters.canonical import Lora
from manylora.adapters.formats.advice import MERGE, describe
from manylora.adapters.formats.config import Config
from manylora.adapters.formats.trainers.unsloth import is_grouped_by_expert
from manylora.spec.errors import AdapterError
from manylora.spec.model.names import STACKS, TensorNames

_SWAPPED_BEFORE = (0, 19, 1)  # PEFT's version


def are_swapped(
    a_widths: Mapping[str, int],
    shapes: Mapping[str, tuple[int, int]],
    config: Config,
    names: TensorNames,
) -> bool:
    """Whether the stacks come from an older PEFT, which took their outputs for their inputs.

    Both maps are by the stack's path. A shape is the outputs and inputs of one expert's matrix.
    The width of A tells, unless all matrices are square. Then only PEFT's version can, and an
    adapter from a version that may have swapped them is refused.
    """
    oblong = {path: shape for path, shape in shapes.items() if shape[0] != shape[1]}
    if oblong:
        return all(a_widths[path] == outputs for path, (outputs, _) in oblong.items())
    version = tuple(map(int, re.findall(r"\d{1,9}", config.peft_version or "")))
    # Up to 0.18.1, PEFT read every stack as [experts, inputs, outputs], which is right for models
    # with `transposed_stacks`. 0.19.0 swapped the sides in all models.
    was_right = names.transposed_stacks and version[:3] <= (0, 18, 1)
    if shapes and version < _SWAPPED_BEFORE and not was_right:
        which = f"{config.peft_version:.20}" if version else "0.17, which wrote no peft_version,"
        raise AdapterError(
            f"{describe(min(shapes))} is square, and PEFT {which} may have saved "
            f"its factors the other way round. With that version: {MERGE}"
        )
    return False


def from_stacked(
    path: str, lora: Lora, experts: int, swapped: bool, config: Config, names: TensorNames
) -> Iterator[tuple[str, Lora]]:
    """Yield the path and the term of each projection in a stack. See `are_swapped` for the flag."""
    parameter = path.rpartition(".")[2]
    rank = len(lora.a) // experts
    a, b = lora.a, lora.b  # [experts * rank, inputs], [experts * rank, outputs]
    # In A, an expert's rows follow each other. In PEFT's B, the experts take turns, so B is
    # put into A's order. Older versions of Unsloth saved it in that order already.
    if rank > 1 and not is_grouped_by_expert(config.expert_b_layouts, parameter):
        b = b.unflatten(0, (rank, experts)).transpose(0, 1).flatten(0, 1)
    if swapped:
        a, b = b, a
    yield from split_gate_up(path, Lora(a, b, lora.scale, (rank,) * experts), names)


def split_gate_up(path: str, lora: Lora, names: TensorNames) -> Iterator[tuple[str, Lora]]:
    """Yield gate_proj and up_proj, which share one A, for a gate_up_proj.

    The term of any other module, down_proj included, comes out unchanged.
    """
    owner, _, parameter = path.rpartition(".")
    if parameter not in STACKS:
        yield path, lora
        return
    for module, outputs in names.stack_outputs(parameter, lora.b.shape[1]).items():
        yield f"{owner}.{module}", replace(lora, b=lora.b[:, outputs])


def from_batched(a: Tensor, b: Tensor, scale: float, experts: int) -> Lora:
    """From A of [experts, rank, inputs] and B of [experts, outputs, rank].

    A factor that all experts share has a first dimension of 1.
    """
    rank = a.shape[1]
    a_rows = a.expand(experts, -1, -1).flatten(0, 1)
    b_rows = b.expand(experts, -1, -1).transpose(1, 2).flatten(0, 1)
    return Lora(a_rows, b_rows, scale, (rank,) * experts)


def from_apart(loras: Mapping[str, Lora], experts: int) -> Iterator[tuple[str, Lora]]:
    """Join the terms of single experts, which may have different ranks and scales, or none."""
    projections: dict[str, dict[int, Lora]] = {}
    for path, lora in loras.items():
        owner, expert, module = path.rsplit(".", 2)
        projections.setdefault(f"{owner}.{module}", {})[int(expert)] = lora
    for path, by_expert in projections.items():
        terms = [by_expert[expert] for expert in sorted(by_expert)]
        ranks = tuple(len(by_expert[i].a) if i in by_expert else 0 for i in range(experts))
        a = _concatenate([term.a for term in terms], dim=0)
        b = _concatenate([term.b.T for term in terms], dim=1).T
        # A `Lora` has one scale. An expert with a smaller one has its B multiplied by the ratio.
        scale = max((term.scale for term in terms), key=abs)
        if any(term.scale != scale for term in terms):
            ratios = [term.scale / scale for term in terms for _ in range(len(term.a))]
            b = b.float() * torch.tensor(ratios, device=b.device)[:, None]
        yield path, Lora(a, b, scale, ranks)


def without_zero_rows(modules: Mapping[str, Lora]) -> dict[str, Lora]:
    """Drop the rank rows whose B is zero, such as those of an expert that no token reached.

    They add nothing to the output, but would take memory. A term with no other rows is left out.
    """
    kept = {}
    # By the identity of A and the rows kept, so that gate_proj and up_proj can still share one A.
    reduced_a: dict[tuple[int, ...], Tensor] = {}
    for path, lora in modules.items():
        b = lora.b if lora.b.itemsize > 1 else lora.b.float()  # float8 lacks the ops below
        rows = b.any(1).nonzero()[:, 0].cpu()
        if len(rows) == len(b):
            kept[path] = lora
        elif len(rows):
            expert_of_row = torch.repeat_interleave(torch.tensor(lora.ranks))[rows]
            ranks = tuple(expert_of_row.bincount(minlength=len(lora.ranks)).tolist())
            a = reduced_a.setdefault((id(lora.a), *rows.tolist()), lora.a[rows])
            kept[path] = Lora(a, b[rows], lora.scale, ranks)
    return kept


def _concatenate(factors: list[Tensor], dim: int) -> Tensor:
    if len({factor.dtype for factor in factors}) > 1:
        factors = [factor.float() for factor in factors]
    return torch.cat(factors, dim)
