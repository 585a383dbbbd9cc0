"""Finds a transformers model's spec without its weights, by tracing one forward pass.

The pass runs on the CPU. All weights are zeros that take no memory, and attention and the linear
layers only record how they are called. Whatever we could not compute exactly is refused here, if it
can be seen without weights; `self_check.py` finds the rest.
"""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from manylora.spec.model import LayerSpec, ModelSpec
from manylora.spec.model.names import EMBEDDING, HEAD, TensorNames
from manylora.spec.model.traced import TracedLinear, TracedModel
from manylora.transformers_impl import patching
from manylora.transformers_impl.attention_tracer import AttentionTracer
from manylora.transformers_impl.loading import (
    build_without_weights,
    read_config,
    refusal,
    refusing_errors,
)
from manylora.transformers_impl.op_watcher import OpWatcher
from manylora.transformers_impl.quiet import quiet_libraries

# The traced pass's sequences and their length. That is a prime, so that no other dimension has it.
_SHAPE = (2, 37)
_MAX_CONTEXT = 2**24  # a table has a row for each position


@quiet_libraries()
def trace_model(folder: Path) -> ModelSpec:
    config = read_config(folder)
    stored_dtype = config.dtype and str(config.dtype).removeprefix("torch.")
    model = build_without_weights(config)
    text_config = model.config.get_text_config(decoder=True)
    _refuse_known_obstacles(model, text_config)
    context = getattr(text_config, "max_position_embeddings", None)
    if not isinstance(context, int) or not _SHAPE[1] < context <= _MAX_CONTEXT:
        raise refusal(
            f"max_position_embeddings is {context}, and must be above {_SHAPE[1]} and at most "
            f"{_MAX_CONTEXT}"
        )

    tracer = _ModelTracer(model, context)
    with refusing_errors("in a forward pass"):
        traced = tracer.run()
    attentions = tracer.attention.specs
    return ModelSpec(
        family=config.model_type,
        vocab=traced.head.outputs,
        hidden=traced.head.inputs,
        layers=tuple(LayerSpec(attention=each, mlp=None, norms=()) for each in attentions),
        context=context,
        norm_eps=0.0,  # the norms are the model's own
        tied=tracer.tied,
        names=_tensor_names(traced, model),
        dtype=stored_dtype,
        traced=traced,
    )


def _refuse_known_obstacles(model: Any, text_config: Any) -> None:
    """These would be refused later too, but for a symptom and not for their cause."""
    for layer_type in getattr(text_config, "layer_types", None) or ():
        if re.search("linear|mamba|conv|hybrid|recurrent", layer_type):
            raise refusal(f"its {layer_type!r} layers mix tokens outside attention")
    if not model._can_set_attn_implementation():
        raise refusal("its code does not use transformers' attention interface")
    for module in model.modules():
        rope_types = str(getattr(module, "rope_type", ""))  # one, or one for each kind of layer
        if found := re.search("dynamic|longrope", rope_types):
            raise refusal(f"its rotary type {found[0]!r} changes with the sequence's length")


class _ModelTracer:
    """Puts recording stand-ins into a model on the meta device, and runs it."""

    def __init__(self, model: Any, context: int) -> None:
        self._model = model
        sequences, length = _SHAPE
        # The last positions, so that a table that is shorter than the context fails here.
        self._positions = torch.arange(context - length, context).repeat(sequences, 1)
        # It refuses uses of positions that we cannot serve, and records what is done to the logits.
        self._watcher = OpWatcher(self._positions)
        self.attention = AttentionTracer(self._watcher, _SHAPE, context)
        self._row_shapes: dict[str, list[tuple[int, ...]]] = defaultdict(list)  # by path, each call
        self._final_states: Tensor | None = None  # the decoder's output
        self._head_takes_final_states = False

        self._linears: dict[str, TracedLinear] = {}
        for path, module in model.named_modules():
            if patching.is_linear(module):
                outputs, inputs = patching.weight_of(module).shape
                self._linears[path] = TracedLinear(path, inputs, outputs, module.bias is not None)
        paths = {module: path for path, module in model.named_modules()}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or paths.get(head) not in self._linears:
            raise refusal("its embedding is no plain table, or its LM head no plain linear layer")
        self._embedding_path = paths[embedding]
        self._head = self._linears.pop(paths[head])
        if embedding.weight.shape != (self._head.outputs, self._head.inputs):
            raise refusal("its embedding and its LM head differ in shape")
        self.tied = embedding.weight is head.weight

    def run(self) -> TracedModel:
        model = self._model
        like = torch.empty(0)
        model.set_submodule(self._embedding_path, patching.StandIn(self._embed, like))
        model.set_submodule(self._head.path, patching.StandIn(self._run_head, like))
        for path, linear in self._linears.items():
            model.set_submodule(path, patching.StandIn(partial(self._project, linear), like))
        _fill_with_zeros(model)
        patching.set_attention(model, patching.TRACING)
        for decoder in (model.get_decoder(), model.base_model):  # some models call only the first
            decoder.register_forward_hook(self._note_final_states)

        tokens = torch.zeros(_SHAPE, dtype=torch.int64)
        calls = patching.attention_calls(self.attention.attend, self.attention.make_mask)
        with torch.no_grad(), calls, self._watcher:
            logits = model(
                input_ids=tokens,
                position_ids=self._positions,
                # Without this, transformers would read the positions to look for packed sequences.
                attention_mask=torch.ones_like(tokens),
                use_cache=False,
            ).logits

        if not self.attention.specs:
            raise refusal("its code does not use transformers' attention interface")
        ends = (self._embedding_path, self._head.path)
        if any(self._row_shapes[path] != [_SHAPE] for path in ends):
            raise refusal("it does not call its embedding and its LM head once for each token")
        if not self._watcher.is_logits(logits) or logits.shape != (*_SHAPE, self._head.outputs):
            raise refusal("its logits are not its LM head's output")
        return TracedModel(
            embedding_path=self._embedding_path,
            linears=tuple(each for each in self._linears.values() if self._takes_lora(each.path)),
            head=self._head,
            logit_steps=tuple(self._watcher.logit_steps),
            head_takes_final_states=self._head_takes_final_states,
        )

    def _takes_lora(self, path: str) -> bool:
        """Whether a linear layer always gets one row for each token, as our LoRA ops assume."""
        if "experts" in path.split("."):
            return False  # it only seems to, because zero weights send all tokens the same way
        row_shapes = set(self._row_shapes[path])
        return bool(row_shapes) and row_shapes <= {_SHAPE, (_SHAPE[0] * _SHAPE[1],)}

    def _embed(self, tokens: Tensor) -> Tensor:
        self._row_shapes[self._embedding_path].append(tuple(tokens.shape))
        return torch.zeros(*tokens.shape, self._head.inputs)

    def _project(self, linear: TracedLinear, x: Tensor) -> Tensor:
        self._row_shapes[linear.path].append(tuple(x.shape[:-1]))
        # The result is computed from x, so that the watcher can follow values through the layer.
        return x[..., :1] * torch.zeros(linear.outputs)

    def _note_final_states(self, decoder: nn.Module, inputs: Any, output: Any) -> None:
        self._final_states = getattr(output, "last_hidden_state", None)

    def _run_head(self, x: Tensor) -> Tensor:
        """Stand in for the LM head, and note whether x is the decoder's output, unchanged.

        Only then can the model serve embeddings and classifiers, which read the head's input.
        """
        states = self._final_states
        self._head_takes_final_states = states is not None and states.data_ptr() == x.data_ptr()
        self._watcher.refuse_counted_positions(x)
        logits = self._project(self._head, x)
        self._watcher.follow_logits(logits)
        return logits


def _fill_with_zeros(model: nn.Module) -> None:
    """Replace all parameters and buffers with zeros on the CPU."""
    largest = max((each.numel() for each in (*model.parameters(), *model.buffers())), default=0)
    zeros = torch.from_numpy(np.zeros(largest, np.float32))  # NumPy's take no memory until written

    def zeros_like(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float32:
            return zeros[: tensor.numel()].view(tensor.shape)
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, nn.Parameter(zeros_like(parameter), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, zeros_like(buffer))


def _tensor_names(traced: TracedModel, model: Any) -> TensorNames:
    """Modules keep the model's own names, but for the two that the adapter code knows by name."""
    names = TensorNames(
        renames=(
            (_spellings(traced.embedding_path, model), f"{EMBEDDING}."),
            (_spellings(traced.head.path, model), f"{HEAD}."),
            # Other canonical names that start like this are those of a vision tower.
            (r"^model\.(?!layers\.|embed_tokens\.)", ""),
        )
    )
    paths = [traced.embedding_path, traced.head.path, *(each.path for each in traced.linears)]
    if len({names.canonical(path) for path in paths}) < len(paths):
        raise refusal("adapters' names for two of its linear layers could not be told apart")
    return names


def _spellings(path: str, model: Any) -> str:
    """A pattern for a module's name in the model, and for the one that checkpoints may have."""
    [stored] = revert_weight_conversion(model, {f"{path}.weight": torch.empty(0)})
    names = {TensorNames().canonical(name) for name in (path, stored.removesuffix(".weight"))}
    # Some checkpoints, such as GPT-2's, leave out the base model's prefix.
    names |= {name.removeprefix(f"{model.base_model_prefix}.") for name in names}
    return rf"^({'|'.join(map(re.escape, sorted(names)))})\."
