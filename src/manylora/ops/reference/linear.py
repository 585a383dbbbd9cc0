"""GEMMs with the base weights in plain torch. A quantized weight is dequantized once, at load."""

import torch.nn.functional as F
from torch import Tensor

from manylora.ops.config import BackendConfig
from manylora.ops.interfaces import LinearOps
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.types import PackedWeight, QuantizedInput


class ReferenceLinear(LinearOps):
    def __init__(self, config: BackendConfig) -> None:
        self._config = config

    def pack(self, matrix: Tensor, logits: bool = False) -> PackedWeight:
        """`logits` is ignored, since every result has the activations' dtype anyway."""
        return matrix

    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return F.linear(x, weight)

    def pack_quantized(
        self, matrix: Quantized, logits: bool = False
    ) -> tuple[PackedWeight, ActivationQuant | None]:
        dense = matrix.dequantize().to(self._config.device, self._config.dtype)
        quant = matrix.input_quant if self._config.emulate_activation_quant else None
        return self.pack(dense, logits), quant

    def matmul_quantized(
        self,
        x: Tensor,
        weight: PackedWeight,
        quant: ActivationQuant | None,
        quantized_x: QuantizedInput | None,
    ) -> Tensor:
        """`quantized_x` is ignored, since no op of this back end makes an FP8 copy."""
        if quant:
            x = quant.fake_quantize(x)
        return self.matmul(x, weight)
