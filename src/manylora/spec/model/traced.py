"""What tracing has found in a model that runs transformers' own code, besides its attention.

`manylora.transformers_impl` makes this, for `--model-impl transformers`.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from manylora.spec.model.names import TensorNames
from manylora.spec.model.shards import Roles, SiteMaker

#: One thing that is done to the LM head's output: a tanh, or a multiplication by this number.
LogitStep: TypeAlias = float | Literal["tanh"]
#: Why a model gives no embeddings or classes, unless `TracedModel.head_takes_final_states`.
CHANGED_STATES = (
    "its code changes the final hidden states on their way to the LM head, and with --model-impl "
    "transformers only the head's input can be read."
)


@dataclass(frozen=True)
class TracedLinear:
    """A linear layer that every token goes through, and so one that can take LoRA."""

    path: str  # its name among the model's modules
    inputs: int
    outputs: int
    bias: bool


@dataclass(frozen=True, kw_only=True)
class TracedModel:
    embedding_path: str
    linears: tuple[TracedLinear, ...]  # all but the LM head
    head: TracedLinear
    logit_steps: tuple[LogitStep, ...]
    head_takes_final_states: bool  # whether the LM head's input is the decoder's output, unchanged

    def sites(self, make: SiteMaker, names: TensorNames) -> Roles:
        """Describe each of `linears` for the ops, by its path. None is fused or split by rank."""
        return {
            each.path: make.replicated(
                names.canonical(each.path), each.inputs, each.outputs, each.bias
            )
            for each in self.linears
        }
