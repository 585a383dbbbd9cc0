"""The two ways in which our code gets into a transformers model.

Attention goes through transformers' `AttentionInterface`, where a config names the function that
its layers call. The embedding and the linear layers are replaced by a `StandIn` each.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

#: Our names for an attention implementation. The first serves requests, and transformers makes no
#: masks for it. The second is for the one pass in which `tracing.py` finds a model's structure.
SERVING = "manylora"
TRACING = "manylora_tracing"

# transformers' tables are global, so the functions in them look up whom they work for.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
_make_mask: ContextVar[Callable[..., Tensor] | None] = ContextVar("make_mask")


def _attention_function(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _attend.get()(*args, **kwargs), None  # None stands for the attention weights


def _mask_function(**kwargs: Any) -> Tensor:
    make_mask = _make_mask.get()
    assert make_mask is not None
    return make_mask(**kwargs)


AttentionInterface.register(SERVING, _attention_function)
AttentionInterface.register(TRACING, _attention_function)
AttentionMaskInterface.register(TRACING, _mask_function)


def set_attention(model: nn.Module, implementation: str) -> None:
    """Make all of a model's attention layers call `implementation`: `SERVING` or `TRACING`."""
    for module in model.modules():  # some hold a copy of the model's config
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = implementation


def skip_padding_warning(model: nn.Module) -> None:
    """Stop models such as GPT-2 from looking for a pad token among their inputs.

    They do so only to log a warning, and reading the answer from a GPU would rule out CUDA graphs.
    """
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *args, **kwargs: None


@contextmanager
def attention_calls(
    attend: Callable[..., Tensor], make_mask: Callable[..., Tensor] | None = None
) -> Iterator[None]:
    """Send the calls that models make in this block, under our two names, to these functions."""
    attend_token = _attend.set(attend)
    mask_token = _make_mask.set(make_mask)
    try:
        yield
    finally:
        _attend.reset(attend_token)
        _make_mask.reset(mask_token)


class StandIn(nn.Module):
    """Takes a module's place, and calls a function in place of its `forward`."""

    def __init__(self, function: Callable[[Tensor], Tensor], like: Tensor) -> None:
        """`like` has the dtype and the device that the stand-in's `weight` reports."""
        super().__init__()
        self._function = function
        # Model code asks a layer's weight for its dtype and device. Code that computes with the
        # weight would bypass the adapters; as this one is empty, it fails.
        self.weight = torch.empty(0, dtype=like.dtype, device=like.device)

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


def is_linear(module: nn.Module) -> bool:
    """Whether a module is a linear layer and nothing more. `Conv1D` is GPT-2's.

    Only such a layer can be replaced by a `StandIn`, and so take LoRA.
    """
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    # A subclass may only spell the product differently, or do more, as a router does. So try it.
    x, weight = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    bias = None if module.bias is None else x[0]
    parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    try:
        y = torch.func.functional_call(module, parameters, x)
        return torch.allclose(y, F.linear(x, weight, bias), atol=1e-5)
    except Exception:
        return False


def weight_of(module: nn.Module) -> Tensor:
    """A linear layer's weight as [outputs, inputs], or an embedding's table."""
    weight = module.get_parameter("weight")
    return weight.T if isinstance(module, Conv1D) else weight
