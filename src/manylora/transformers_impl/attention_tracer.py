"""Finds out, in a traced forward pass, what each call of the attention function asks for.

Each call is a layer of the KV cache. Its window is read from its mask, which is what transformers'
own attention goes by.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from manylora.models.config import MAX_HEAD_DIM
from manylora.spec.model import AttentionSpec
from manylora.spec.model.rope import Rope
from manylora.transformers_impl.loading import refusal
from manylora.transformers_impl.op_watcher import OpWatcher

#: The model's code has rotated queries and keys already, so ours turns them by an angle of 0.
NO_ROTATION = Rope.without_rotation(pairs=1)
# Arguments that say what the mask says too, or that models hand down for other parts of theirs.
_HARMLESS_ARGUMENTS = {"sliding_window", "is_causal", "position_ids", "cache_position"}
_HARMLESS_ARGUMENTS |= {"return_dict", "logits_to_keep"}


class AttentionTracer:
    def __init__(self, watcher: OpWatcher, shape: tuple[int, int], context: int) -> None:
        """`shape` is the traced pass's sequences and their length.

        `context` is the model's `max_position_embeddings`. `watcher` follows the pass's torch ops,
        and so knows which tensors depend on positions that the model has counted for itself.
        """
        #: One for each call of `attend`. They become the layers of the `ModelSpec`.
        self.specs: list[AttentionSpec] = []
        self._watcher = watcher
        self._shape = shape
        self._context = context
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []

    def make_mask(
        self, mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any
    ) -> Tensor:
        """Return zeros in place of a mask, by whose identity `attend` finds its `mask_function`.

        transformers sets `use_vmap` when a model combines the usual mask with a rule of its own.
        """
        if use_vmap:
            raise refusal("it adds a rule of its own to the attention mask")
        sequences, length = self._shape
        mask = torch.zeros(sequences, 1, length, length)
        self._masks.append((mask, mask_function))
        return mask

    def attend(
        self,
        module: nn.Module,
        query: Tensor,  # [sequences, heads, length, dim]
        key: Tensor,  # [sequences, KV heads, length, dim]
        value: Tensor,  # [sequences, KV heads, length, value dim]
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,  # the sinks
        **others: Any,
    ) -> Tensor:
        """Add this call's spec to `specs`, or refuse what our attention lacks. Returns zeros."""
        layer = type(module).__name__
        # Positions from the model's own `arange`, not from `position_ids`, would be 0 in our steps.
        self._watcher.refuse_counted_positions(query, key, value)
        for name, given in others.items():
            is_used = isinstance(given, Tensor) or bool(given)
            if is_used and name not in _HARMLESS_ARGUMENTS:
                raise refusal(f"{layer} passes {name!r} to attention, and ours has no such option")
        if any((each.shape[0], each.shape[2]) != self._shape for each in (query, key, value)):
            raise refusal(f"{layer} does not have one query, key and value for each token")
        heads = query.shape[1]
        kv_heads = key.shape[1]
        if heads % kv_heads or value.shape[1] != kv_heads:
            raise refusal(f"the heads of {layer} do not share keys and values in equal groups")
        head_dim = max(query.shape[3], value.shape[3])  # the narrower is padded with zeros
        if head_dim > MAX_HEAD_DIM:
            raise refusal(f"{layer} has heads of size {head_dim}, and {MAX_HEAD_DIM} is the most")
        spec = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rope=NO_ROTATION,
            scale=query.shape[3] ** -0.5 if scaling is None else float(scaling),
            window=self._window(layer, attention_mask),
            soft_cap=softcap,
            sinks=s_aux is not None,
        )
        self.specs.append(spec)
        return torch.zeros(*self._shape, heads, value.shape[3])

    def _window(self, layer: str, given: Tensor | None) -> int | None:
        """Evaluate the layer's mask across the whole context, and return its sliding window."""
        functions = [function for mask, function in self._masks if mask is given]
        if not functions or given is None or given.any():
            raise refusal(f"{layer} makes a mask of its own, or adds a bias such as ALiBi to one")
        context = self._context
        zero = torch.tensor(0)
        keys = torch.arange(context)

        def visible_to(query: int) -> Tensor:
            try:
                return functions[0](zero, zero, torch.tensor(query), keys).expand(context)
            except IndexError as error:  # it looks into a tensor as long as the traced sequences
                raise refusal(f"the mask of {layer} depends on the tokens") from error

        if visible_to(0)[1:].any():
            raise refusal(f"{layer} is bidirectional")
        window = int(visible_to(context - 1).sum())
        for query in (context // 3, context // 2, context - 2, context - 1):
            if not torch.equal(visible_to(query), (keys <= query) & (keys > query - window)):
                raise refusal(f"the mask of {layer} is neither causal nor a sliding window")
        return None if window == context else window
