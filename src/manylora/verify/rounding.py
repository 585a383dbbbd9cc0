"""Makes a transformers model round to FP8 where the engine does, to show what that alone costs."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from manylora.ops.quantized import ActivationQuant, Quantized, to_fp8
from manylora.spec.model import ModelSpec


class Fp8Cache(DynamicCache):  # type: ignore[misc]
    """Rounds keys and values as `--kv-cache-dtype fp8` does."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded_keys = to_fp8(keys).to(keys.dtype)
        rounded_values = to_fp8(values).to(values.dtype)
        return super().update(rounded_keys, rounded_values, *args, **kwargs)


def round_projections(model: nn.Module, spec: ModelSpec, rounds_inputs: bool) -> None:
    """Round the weights that `--quantization fp8` converts, and the inputs of FP8 products.

    `rounds_inputs` says whether the engine's device has such products. Two things differ from the
    engine: a checkpoint's static input scale is replaced by one computed for each token, and in a
    stack of experts only the first projection's input is rounded.
    """
    quantization = spec.quantization
    if quantization is None:
        return
    for name, parameter in list(model.named_parameters()):
        path = spec.names.canonical(name.removesuffix(".weight"))
        scheme = quantization.scheme(path)
        if not scheme or scheme.inputs == "exact" or not quantization.covers(path):
            continue
        module_name, _, attribute = name.rpartition(".")
        module = model.get_submodule(module_name)
        if quantization.converted:
            transposed = parameter.ndim == 3 and spec.names.transposed_stacks
            _round_weight(module, attribute, transposed)
        if rounds_inputs:
            quant = ActivationQuant(scheme.input_group)
            module.register_forward_pre_hook(partial(_round_input, quant))


def _round_weight(module: nn.Module, attribute: str, transposed: bool) -> None:
    """Round a matrix, or each matrix in a stack, to FP8 in place, with a scale for each output.

    `transposed` says that the matrices are stored as [inputs, outputs].
    """
    weight = getattr(module, attribute).data
    if weight.is_meta:  # the weights that do not fit on the GPUs are kept by accelerate's hook
        hook: Any = module._hf_hook
        weight = hook.weights_map[attribute]
    by_output = weight.mT if transposed else weight
    for matrix in by_output if weight.ndim == 3 else [by_output]:
        matrix.copy_(Quantized.as_fp8(matrix).dequantize())


def _round_input(quant: ActivationQuant, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    x: Tensor = args[0]
    return quant.fake_quantize(x.flatten(0, -2)).view_as(x), *args[1:]
