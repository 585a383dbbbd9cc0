"""One *canonical* name for each module, however a checkpoint or an adapter spells it.

The text model's canonical names are those of transformers' Llama, with experts under `mlp.experts`
and their router as `mlp.gate`. A family lists where its own differ in a `TensorNames`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm"
LAYERS = "model.layers."
PER_LAYER = "model.per_layer_"  # starts the names of what makes per-layer embeddings
ROUTER = ".mlp.gate"  # the end of a router's name
ROUTED = ".mlp.experts."  # a part of each routed expert's name
CHOICE_BIAS = "e_score_correction_bias"  # a router's bias that chooses experts, and does not weigh
#: A *stack* is one parameter that holds a matrix of every expert. These are the stacks' names, each
#: with the modules whose outputs follow each other in it.
STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),  # in experts without a gate
    "down_proj": ("down_proj",),
}

# Spellings that many families share. transformers has nested the text model of multimodal
# checkpoints in several ways, and many trainers number a gated MLP's matrices.
_COMMON_RENAMES = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """How one family's tensors are named."""

    # Regular expressions and their replacements, applied in order to a name with a dot at its end.
    renames: tuple[tuple[str, str], ...] = ()
    # The modules of the vision tower and its projector. Files have them with or without "model.".
    tower: tuple[str, ...] = ()
    # Modules like those, but which are not run. Their tensors may be in a file all the same.
    unused: tuple[str, ...] = ()
    # A layer that has a module of this name is not run, such as one for multi-token prediction.
    unused_layer_mark: str | None = None
    # Which of `STACKS` the experts have, in the order in which transformers defines them.
    stacks: tuple[str, str] = ("gate_up_proj", "down_proj")
    # Whether a stack of experts is [experts, inputs, outputs], and not [experts, outputs, inputs].
    transposed_stacks: bool = False
    # The model's hidden size, if its checkpoints hold stacks either way round. The side that has
    # this size then tells which, and a square stack is not transposed.
    either_way_stacks_hidden: int | None = None
    # Whether the outputs of the experts' gate_up_proj alternate between gate and up.
    interleaved_stacks: bool = False

    def canonical(self, name: str) -> str:
        """The canonical name of a tensor or a module."""
        name += "."
        if name.partition(".")[0] in (*self.tower, *self.unused):
            name = f"model.{name}"
        for pattern, replacement in self._compiled_renames:
            name = pattern.sub(replacement, name)
        return name.removesuffix(".")

    @cached_property
    def _compiled_renames(self) -> list[tuple[re.Pattern[str], str]]:
        renames = (*_COMMON_RENAMES, *self.renames)
        return [(re.compile(pattern), replacement) for pattern, replacement in renames]

    def stack_outputs(self, stack: str, outputs: int) -> dict[str, slice]:
        """Which of the `outputs` of a stack in `STACKS` belong to each of its modules."""
        modules = STACKS[stack]
        count = len(modules)
        if self.interleaved_stacks:
            return {module: slice(i, None, count) for i, module in enumerate(modules)}
        return {
            module: slice(i * outputs // count, (i + 1) * outputs // count)
            for i, module in enumerate(modules)
        }

    def is_transposed(self, stack: str, shape: Sequence[int]) -> bool:
        """Whether a stack of weights with this shape is [experts, inputs, outputs]."""
        if self.either_way_stacks_hidden is None:
            return self.transposed_stacks
        hidden_side = 1 if stack == "down_proj" else 2  # in [experts, outputs, inputs]
        return shape[hidden_side] != self.either_way_stacks_hidden

    def is_stack(self, path: str) -> bool:
        return path.endswith(tuple(ROUTED + stack for stack in self.stacks))

    def in_tower(self, name: str) -> bool:
        return _is_within(name, self.tower)

    def is_unused(self, name: str) -> bool:
        """Whether a canonical name is in a module that is not run, whose tensors are skipped."""
        return _is_within(name, self.unused)


def in_text_model(module: str) -> bool:
    """Whether one of a model's modules belongs to its text model, and not to a vision tower."""
    text_modules = (LAYERS, EMBEDDING, FINAL_NORM, PER_LAYER)
    # A tower's canonical names all start with "model.", unlike the LM head's.
    return module.startswith(text_modules) or not module.startswith("model.")


def _is_within(name: str, modules: tuple[str, ...]) -> bool:
    return any(name.startswith(f"model.{module}.") for module in modules)
