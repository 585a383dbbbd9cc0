"""Judges the engine's log-probabilities, and writes the rows of the table.

Every figure is a distance from the *exact* log-probabilities, which transformers and PEFT give in
float32. The engine's distance is its *error*. PEFT's own, in the engine's dtype, is the *noise*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.verify.samples import Sample

# The tolerances are for sums in another order, which differ even in float32. The factors multiply
# the noise: two implementations round in different places, so neither errs just as much. The fewer
# tokens a bound is on, the more their errors scatter, and so the wider it is.
TOLERANCE = 1e-3  # of a mean
TOKEN_TOLERANCE = 1e-2
NOISE_FACTOR = 2  # for the mean of all tokens
PART_FACTOR = 4  # for the mean of one sample's prompt, or of its generated tokens
TOKEN_FACTOR = 5  # for one token, against the noise at its own worst token


@dataclass(frozen=True)
class Comparison:
    """Of the base model, or of one adapter. The figures are means over all tokens."""

    tokens: int
    difference: float  # of the engine
    largest: float  # the engine's at its worst token
    noise: float  # of PEFT itself, with the engine's dtype and quantization
    effect: float | None  # of the base model without the adapter; None if there is no adapter
    local_fault: str | None = None  # where single samples are off, which the mean may hide

    @classmethod
    def of(
        cls,
        samples: Sequence[Sample],
        exact: Tensor,
        rounded: Tensor,
        base: Tensor | None,
        has_router: bool,
    ) -> "Comparison":
        """The tensors are log-probabilities of the samples' tokens, joined: [tokens].

        `rounded` are PEFT's with the engine's dtype and quantization. `base` are the exact ones
        without the adapter, or None if the samples are the base model's.
        """
        ours = torch.tensor([value for sample in samples for value in sample.logprobs])
        errors = (ours - exact).abs()
        noise = (rounded - exact).abs()
        faults = _find_local_faults(samples, errors, noise)
        # Even in float32, a router's near tie may send a token to another expert, which changes
        # the rest of that sample. It does not strike most of the samples at once.
        excused = math.ceil(len(samples) / 2) if has_router else 0
        return cls(
            tokens=len(exact),
            difference=errors.mean().item(),
            largest=errors.max().item(),
            noise=noise.mean().item(),
            effect=None if base is None else (base - exact).abs().mean().item(),
            local_fault=faults[0] if len(faults) > excused else None,
        )

    @property
    def allowed(self) -> float:
        return NOISE_FACTOR * self.noise + TOLERANCE

    @property
    def mean_passes(self) -> bool:
        return self.difference <= self.allowed  # false for NaN too

    @property
    def passes(self) -> bool:
        return self.mean_passes and self.local_fault is None

    @property
    def verdict(self) -> str:
        if not self.mean_passes:
            return "OFF"
        if self.local_fault:
            return f"OFF {self.local_fault}"
        if self.effect is not None and self.effect <= self.allowed:
            return "ok, but the effect is too small to tell; try --prompt"
        return "ok"


def _find_local_faults(samples: Sequence[Sample], errors: Tensor, noise: Tensor) -> list[str]:
    """For each sample that is off, say where. Prompts and generated tokens take other kernels."""
    token_limit = TOKEN_FACTOR * noise.max().item() + TOKEN_TOLERANCE
    mean_noise = noise.mean().item()

    def is_off(part: slice) -> bool:
        count = part.stop - part.start
        noise_sum = max(noise[part].sum().item(), count * mean_noise)
        # One token's limit is added, since a part may be too short to average out its worst token.
        limit = PART_FACTOR * noise_sum + count * TOLERANCE + token_limit
        return errors[part].sum().item() > limit

    faults = []
    start = 0
    for number, sample in enumerate(samples, 1):
        end = start + len(sample.logprobs)
        prompt_end = end - sample.generated
        worst = int(errors[start:end].argmax())
        if errors[start + worst] > token_limit:
            kind = "prompt" if start + worst < prompt_end else "generated"
            faults.append(f"at a {kind} token of sample {number} (position {worst + 1})")
        elif is_off(slice(start, prompt_end)):
            faults.append(f"in the prompt of sample {number}")
        elif is_off(slice(prompt_end, end)):
            faults.append(f"in the generated tokens of sample {number}")
        start = end
    return faults


def format_header(name_width: int) -> str:
    return _format_line("", name_width, ["Tokens", "Difference", "Largest", "Noise", "Effect"], "")


def format_row(name: str, name_width: int, comparison: Comparison) -> str:
    figures = [comparison.difference, comparison.largest, comparison.noise, comparison.effect]
    cells = ["-" if figure is None else f"{figure:.6f}" for figure in figures]
    return _format_line(name, name_width, [str(comparison.tokens), *cells], comparison.verdict)


def _format_line(name: str, name_width: int, cells: list[str], verdict: str) -> str:
    columns = "".join(f"{cell:>12}" for cell in cells)
    return f"{name:<{name_width}}{columns}  {verdict}".rstrip()
