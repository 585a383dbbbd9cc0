"""Watches the torch ops of a traced forward pass, for what a short test prompt would not show."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from manylora.spec.model.traced import LogitStep
from manylora.transformers_impl.loading import refusal

aten = torch.ops.aten
_COPIES = (aten._to_copy, aten.clone)
_MULTIPLICATIONS = (aten.mul, aten.mul_)
_DIVISIONS = (aten.div, aten.div_)
_SWITCHES = (aten._local_scalar_dense, aten.max, aten.amax)  # the first is a read on the host


class _TensorSet:
    """A set of tensors that also has every view of them."""

    def __init__(self, *tensors: Tensor) -> None:
        self._by_address: dict[int, Tensor] = {}  # held, so that no address is used again
        self.add(list(tensors))

    def add(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.numel():  # empty tensors have no address of their own
                self._by_address[tensor.untyped_storage().data_ptr()] = tensor

    def has_any(self, tensors: list[Tensor]) -> bool:
        return any(each.untyped_storage().data_ptr() in self._by_address for each in tensors)


class OpWatcher(TorchDispatchMode):
    """Follows three kinds of value through the ops.

    - The `position_ids`. If the model reads one on the host or takes the largest, it switches on
      the sequence's length, and then earlier tokens' cached keys would be out of date.
    - Positions that the model counts for itself, with an `arange` of the sequence's length. In a
      step of ours those would all be 0, since the model gets each token as a sequence of length 1.
    - The LM head's output. What is done to that becomes `logit_steps`, which
      `TransformersDecoder` repeats on the output of our own LM head.
    """

    def __init__(self, position_ids: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._length = position_ids.shape[1]
        self._given_positions = _TensorSet(position_ids)
        self._counted_positions = _TensorSet()
        self._logits = _TensorSet()
        self.logit_steps: list[LogitStep] = []

    def refuse_counted_positions(self, *tensors: Tensor) -> None:
        """Refuse the model if these inputs of attention or the LM head use counted positions."""
        if self._counted_positions.has_any(list(tensors)):
            raise refusal("it counts positions for itself, and does not go by position_ids")

    def follow_logits(self, logits: Tensor) -> None:
        """Record the ops on this tensor from now on. The tracer passes the LM head's output."""
        self._logits = _TensorSet(logits)

    def is_logits(self, tensor: Tensor) -> bool:
        """Whether this is the LM head's output after all `logit_steps`, as a model must return."""
        return self._logits.has_any([tensor])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = op.overloadpacket
        inputs = _tensors_in((args, kwargs))
        reads_positions = self._given_positions.has_any(inputs)
        if kind is aten.convolution:
            raise refusal("it mixes tokens outside attention, with a convolution")
        if kind in _SWITCHES and reads_positions:
            raise refusal("it switches on the largest position, as dynamic rotary scaling does")

        result = op(*args, **kwargs or {})
        outputs = _tensors_in(result)
        if reads_positions:
            # Angles and embeddings, which are floats, no longer count as positions.
            self._given_positions.add([each for each in outputs if not each.is_floating_point()])
        counts = kind is aten.arange and len(result) == self._length
        if counts or self._counted_positions.has_any(inputs):
            self._counted_positions.add(outputs)
        if self._logits.has_any(inputs) and not op.is_view:
            self._add_logit_step(kind, args)
            self.follow_logits(result)
        return result

    def _add_logit_step(self, kind: Any, args: Any) -> None:
        by_number = len(args) == 2 and isinstance(args[1], int | float)
        if kind in _MULTIPLICATIONS and by_number:
            self.logit_steps.append(float(args[1]))
        elif kind in _DIVISIONS and by_number:
            self.logit_steps.append(1 / args[1])
        elif kind is aten.tanh:
            self.logit_steps.append("tanh")
        elif kind not in _COPIES:
            raise refusal(f"it changes the LM head's output with {kind}")


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
