"""Compares a model that has our ops put in with the untouched one, on a few short prompts.

The untouched model runs each prompt whole, and every call of a linear layer is recorded. Ours runs
them side by side in chunks. After each linear layer is compared, its output is replaced by the
recorded one. So rounding errors do not add up over the layers, the comparison is sharp in 16 bits
too, and a refusal can say where the two models part.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from manylora.ops.batch import Batch
from manylora.spec.model.traced import TracedModel
from manylora.transformers_impl.decoder import TransformersDecoder
from manylora.transformers_impl.loading import refusal, refusing_errors
from manylora.transformers_impl.quiet import quiet_libraries

# Limits on a row's error, as a share of the row's length. In float32 every row is held to the
# limit. In 16 bits the median is, as rounding may send a few tokens to other experts.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1

#: A linear layer's input and output, each [tokens, width].
_Call = tuple[Tensor, Tensor]


class SelfCheck:
    """Making it runs the untouched model. A *token index* counts through all prompts."""

    @torch.no_grad()
    @quiet_libraries()
    def __init__(self, untouched: Any, traced: TracedModel, prompts: list[list[int]]) -> None:
        self._traced = traced
        self._paths = [linear.path for linear in traced.linears]
        self._errors: dict[str, list[Tensor]] = defaultdict(list)  # each row's, by what is compared

        passes = [self._record(untouched, prompt) for prompt in prompts]
        self._logits = torch.cat([logits for logits, _ in passes])
        self._calls: list[_Call] = []  # in their order; the LM head's is the last
        for same_call in zip(*(calls for _, calls in passes), strict=True):
            inputs, outputs = zip(*same_call, strict=True)
            self._calls.append((torch.cat(inputs), torch.cat(outputs)))

    @quiet_libraries()
    def compare(
        self, decoder: TransformersDecoder, steps: Iterable[tuple[Batch, list[int]]]
    ) -> None:
        """Run the steps, each a batch and its rows' token indices. Raises if the models differ."""
        for batch, indices in steps:
            calls = iter([(x[indices], y[indices]) for x, y in self._calls])
            hooks = _hooked(decoder.model, self._paths, partial(self._compare_call, calls))
            with refusing_errors("on our attention and linear layers"), hooks:
                hidden = decoder.hidden_states(batch.tokens, batch).contiguous()
            expected_hidden, _ = next(calls)
            self._add_errors(f"the input of {self._traced.head.path}", hidden, expected_hidden)
            hidden[: len(indices)] = expected_hidden
            logits = decoder.logits(hidden, batch)[:, : decoder.spec.vocab]
            self._add_errors("the logits", logits, self._logits[indices])

        in_float32 = decoder.ops.config.dtype == torch.float32
        tolerance = _FLOAT32_TOLERANCE if in_float32 else _HALF_TOLERANCE
        for what, by_step in self._errors.items():
            errors = torch.cat(by_step)
            error = float(errors.max() if in_float32 else errors.median())
            if not error <= tolerance:  # true for NaN too
                raise refusal(
                    f"on a test prompt, {what} differs from the untouched model's by {error:.1%}. "
                    "The code before it may mix tokens outside attention, number positions in "
                    "another way, or overflow this dtype"
                )

    def _record(self, untouched: Any, prompt: list[int]) -> tuple[Tensor, list[_Call]]:
        calls = []

        def record(path: str, x: Tensor, y: Tensor) -> None:
            calls.append((_as_rows(x).to("cpu", copy=True), _as_rows(y).to("cpu", copy=True)))

        tokens = torch.tensor([prompt], device=untouched.device)
        paths = [*self._paths, self._traced.head.path]
        with refusing_errors("in a forward pass"), _hooked(untouched, paths, record):
            # It is given no positions, so that those which it assumes are compared with ours.
            logits = untouched(input_ids=tokens, use_cache=False).logits
        return logits[0].cpu(), calls

    def _compare_call(self, calls: Iterator[_Call], path: str, x: Tensor, y: Tensor) -> None:
        expected_x, expected_y = next(calls)
        self._add_errors(f"the input of {path}", _as_rows(x), expected_x)
        self._add_errors(f"the output of {path}", _as_rows(y), expected_y)
        _as_rows(y)[: len(expected_y)] = expected_y

    def _add_errors(self, what: str, ours: Tensor, expected: Tensor) -> None:
        """`ours` may have padding rows at its end."""
        difference = ours[: len(expected)].cpu().float() - expected.float()
        lengths = expected.float().norm(dim=1).clamp(min=1e-12)
        self._errors[what].append(difference.norm(dim=1) / lengths)


def waits_for_gpu(decoder: TransformersDecoder, empty_batch: Batch) -> bool:
    """Whether the model's code waits for the GPU, which it may not do in a CUDA graph."""
    decoder.hidden_states(empty_batch.tokens, empty_batch)  # compiles kernels, which may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        decoder.hidden_states(empty_batch.tokens, empty_batch)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@contextmanager
def _hooked(
    model: nn.Module, paths: list[str], hook: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    """In this block, `hook` gets the path, the input and the output of these modules' calls."""

    def after_call(path: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        hook(path, inputs[0], output)

    with ExitStack() as handles:
        for path in paths:
            module = model.get_submodule(path)
            handles.enter_context(module.register_forward_hook(partial(after_call, path)))
        yield


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
