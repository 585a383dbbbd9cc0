"""The one linear layer, which serves every projection and every adapter.

It returns a `Pending`: the base product, to which the adapters' terms and the bias are still to be
added. The fused op that reads it next does that on its way.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from manylora.layers.matrices import Matrix
from manylora.ops.backend import Backend
from manylora.ops.batch import Batch
from manylora.ops.quantized import ActivationQuant
from manylora.ops.types import Activation, Pending
from manylora.parallel.group import Group
from manylora.spec.model.shards import Site


@dataclass(frozen=True)
class Linear:
    ops: Backend
    site: Site  # the checkpoint modules that it fuses, and this rank's part of each
    weight: Matrix
    bias: Tensor | None = None

    @property
    def input_quant(self) -> ActivationQuant | None:
        """How the weight wants its input in FP8, so that the op before it can make that copy."""
        return self.weight.input_quant

    def __call__(self, x: Activation, batch: Batch) -> Pending:
        base = partial(self.weight, quantized=x.quantized) if x.quantized else self.weight
        return self.ops.lora.project(x.value, base, self.site, self.bias, batch)


@dataclass(frozen=True)
class Embedding:
    """A row-parallel linear layer over the vocabulary, so that adapters apply to it as to any."""

    linear: Linear

    def __call__(self, tokens: Tensor, batch: Batch) -> Pending:
        mine = self.linear.site.inputs  # this rank's range of token ids
        # `len(mine)` counts padding too. A vocabulary that is divided over ranks always has some.
        is_divided = mine.stop - mine.start < len(mine)
        if is_divided:
            # Other ranks' tokens look up the last row of this rank's padding, which is zeros.
            is_mine = (tokens >= mine.start) & (tokens < mine.stop)
            tokens = (tokens - mine.start).where(is_mine, len(mine) - 1)
        return self.linear(Activation(tokens), batch)


@dataclass(frozen=True)
class OutputOps:
    """What a layer can do with a block's output besides giving it to a norm."""

    ops: Backend
    group: Group | None  # the ranks, if there are several

    def scaled(self, x: Pending, scale: float) -> Pending:
        """Multiply an output by a constant of the model, such as its embedding or residual scale.

        The adapters' terms are added first, so they are scaled too. Ranks' parts are not summed.
        """
        if scale == 1:
            return x
        return Pending(self.ops.lora.resolve(x) * scale, x.site, x.batch, replicated=x.replicated)

    def all_reduced(self, x: Pending) -> Tensor:
        """Finish a row-parallel layer's output, and sum it over the ranks."""
        y = self.ops.lora.resolve(x)
        if self.group is None or x.replicated:
            return y
        return self.group.all_reduce(y)

    def added_to(self, residual: Tensor | None, x: Pending) -> Tensor:
        """The residual stream with an output added, for a layer that has no norm at that point."""
        y = self.all_reduced(x)
        return y if residual is None else y + residual
