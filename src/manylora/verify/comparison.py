"""Judges the engine's log-probabilities, and writes the rows of the table.

Every figure is a distance from the *exact* log-probabilities, which transformers and PEFT give in
float32: the mean over all tokens of the absolute difference.
"""

from dataclasses import dataclass

from torch import Tensor

TOLERANCE = 1e-3  # for sums in another order, which differ even in float32
NOISE_FACTOR = 2  # two implementations round in different places, so neither errs just as much


@dataclass(frozen=True)
class Comparison:
    """Of the base model, or of one adapter."""

    tokens: int
    difference: float  # of the engine
    largest: float  # the engine's at its worst token
    noise: float  # of PEFT itself, with the engine's dtype and quantization
    effect: float | None  # of the base model without the adapter; None if there is no adapter

    @classmethod
    def of(cls, exact: Tensor, ours: Tensor, rounded: Tensor, base: Tensor | None) -> "Comparison":
        """All are log-probabilities of the same tokens, [tokens]."""
        errors = (ours - exact).abs()
        return cls(
            tokens=len(exact),
            difference=errors.mean().item(),
            largest=errors.max().item(),
            noise=(rounded - exact).abs().mean().item(),
            effect=None if base is None else (base - exact).abs().mean().item(),
        )

    @property
    def allowed(self) -> float:
        return NOISE_FACTOR * self.noise + TOLERANCE

    @property
    def passes(self) -> bool:
        return self.difference <= self.allowed  # false for NaN too

    @property
    def verdict(self) -> str:
        if not self.passes:
            return "OFF"
        if self.effect is not None and self.effect <= self.allowed:
            return "ok, but the effect is too small to tell; try --prompt"
        return "ok"


def format_header(name_width: int) -> str:
    return _format_line("", name_width, ["Tokens", "Difference", "Largest", "Noise", "Effect"], "")


def format_row(name: str, name_width: int, comparison: Comparison) -> str:
    figures = [comparison.difference, comparison.largest, comparison.noise, comparison.effect]
    cells = ["-" if figure is None else f"{figure:.6f}" for figure in figures]
    return _format_line(name, name_width, [str(comparison.tokens), *cells], comparison.verdict)


def _format_line(name: str, name_width: int, cells: list[str], verdict: str) -> str:
    columns = "".join(f"{cell:>12}" for cell in cells)
    return f"{name:<{name_width}}{columns}  {verdict}".rstrip()
