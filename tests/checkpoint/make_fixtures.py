"""Makes fixtures/ with the formats' own libraries, on a CPU: a seeded matrix, packed and unpacked.

    python -m tests.checkpoint.make_fixtures [case ...]

Run it in an environment of its own, with the versions that the files' metadata name. The cases
with `actorder` need compressed-tensors 0.12, since later versions have dropped it.
"""

import json
import random
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.support.quantized import FORMATS, describe, fit

FOLDER, MODULE = Path(__file__).with_name("fixtures"), "model.layers.0.mlp.up_proj"
# Each is a library, one of FORMATS, changes to it, and a shape.
CASES = {
    "fp8-block": ("transformers", "fp8-small-blocks", {"height": 8}, (16, 96)),
    "fp8-tensor": ("transformers", "fp8-tensor", {}, (16, 96)),
    "ct-fp8-static": ("compressed-tensors", "ct-fp8-static", {}, (16, 96)),
    "ct-fp8-channel": ("compressed-tensors", "ct-fp8-channel", {}, (16, 96)),
    "ct-fp8-partial-blocks": ("compressed-tensors", "ct-fp8-block", {}, (40, 48)),
    "ct-w4": ("compressed-tensors", "ct-w4", {}, (16, 96)),
    "ct-w4-asymmetric": ("compressed-tensors", "ct-w4-asymmetric", {}, (20, 96)),
    "ct-w4-actorder": ("compressed-tensors", "ct-w4-actorder", {}, (16, 96)),
    "ct-w8": ("compressed-tensors", "ct-w8", {"symmetric": False}, (18, 90)),
    "gptq-4": ("gptqmodel", "gptq-4", {}, (32, 64)),
    "gptq-4-asymmetric": ("gptqmodel", "gptq-4-asymmetric", {}, (32, 64)),
    "gptq-4-v2": ("gptqmodel", "gptq-4-v2", {}, (32, 64)),
    "gptq-4-channel": ("gptqmodel", "gptq-4-channel", {}, (32, 64)),
    "gptq-4-desc-act": ("gptqmodel", "gptq-4-desc-act", {"group": 64}, (32, 96)),
    "gptq-8": ("gptqmodel", "gptq-8", {}, (32, 64)),
    "awq": ("autoawq", "awq", {}, (32, 64)),
    "nf4": ("bitsandbytes", "nf4", {}, (15, 112)),
    "nf4-double": ("bitsandbytes", "nf4-double", {}, (152, 112)),  # two blocks of scales
    "fp4": ("bitsandbytes", "fp4", {}, (16, 64)),
}


def source(case):
    """The recipe and the matrix. A row without negative numbers has a zero point of 0."""
    _, name, changes, shape = CASES[case]
    chance = random.Random(0)
    weight = torch.tensor([chance.gauss(0, 0.1) for _ in range(shape[0] * shape[1])]).view(shape)
    weight[2].abs_()
    return replace(FORMATS[name], **changes), weight


def sampled(weight):
    """The rows that a fixture keeps of the library's result."""
    return weight[:: 1 + len(weight) // 50 * 4]


def _linear(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.clone()
    return linear


def with_transformers(recipe, weight):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=describe(recipe)["weight_block_size"])
    owner = SimpleNamespace(quantization_config=config)
    found = Fp8Quantize(owner)._quantize_one("x.weight", weight)
    stored = {name.removeprefix("x."): tensor for name, tensor in found.items()}
    return stored, Fp8Dequantize(owner)._dequantize_one(*stored.values()), config.to_dict()


def with_compressed_tensors(recipe, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams

    config = QuantizationConfig.model_validate(describe(recipe))
    scheme, state = config.config_groups["group_0"], {"weight": weight}
    if recipe.kind == "int":
        groups, state["weight_scale"], zeros = fit(weight, recipe, MODULE)
        state["weight_zero_point"] = (zeros - 2 ** (recipe.bits - 1)).to(torch.int8)
    else:
        sides = zip((recipe.height, recipe.group), weight.shape, strict=True)
        block = [whole if side < 0 else side for side, whole in sides]
        most = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        most = most.flatten() if recipe.height < 0 else most
        state["weight_scale"], _ = calculate_qparams(-most, most, scheme.weights)
    if recipe.inputs == "static":
        state["input_scale"] = torch.tensor([recipe.input_scale])
    compressor = BaseCompressor.get_value_from_registry(config.format)
    if recipe.shuffled:
        given = {"weight_scale": state["weight_scale"], "weight_g_idx": groups.int()}
        stored = given | compressor().compress_weight(
            weight, state["weight_scale"], scheme.weights, g_idx=groups.int()
        )
        result = compressor().decompress_weight(stored, scheme.weights)
    else:
        stored = compressor.compress(state, scheme)
        result = compressor.decompress(stored, scheme)["weight"]
    return stored, result, config.model_dump(mode="json")


def with_gptqmodel(recipe, weight):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model

    fields = {"bits": recipe.bits, "group_size": recipe.group, "sym": recipe.symmetric}
    fields["desc_act"] = bool(recipe.shuffled)
    config = QuantizeConfig(**fields, format="gptq_v2" if recipe.v2 else "gptq")
    module = TorchLinear(**fields, in_features=weight.shape[1], out_features=len(weight))
    groups, scales, zeros = fit(weight, recipe, MODULE)
    module.pack_original(_linear(weight), scales.float(), zeros, groups.int())
    if not recipe.v2:
        model.convert_gptq_v2_to_v1_format_module(module, config)
    stored = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if not recipe.v2:
        model.convert_gptq_v1_to_v2_format_module(module, recipe.bits, torch.int32)
    module.optimized = True  # or else it compiles
    module.post_init()
    return stored, module.dequantize_weight().T, config.to_dict() | {"meta": {}}  # local paths


def with_autoawq(recipe, weight):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    groups, scales, zeros = fit(weight, recipe, MODULE)
    low, high = (((code - zeros) * scales)[:, groups] for code in (0, 15))
    linear = _linear(weight.clamp(low, high))  # it packs without clamping
    module = WQLinear_GEMM.from_linear(linear, 4, recipe.group, False, scales.T.float(), zeros.T)
    result = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, recipe.group)
    config = AwqConfig(q_group_size=recipe.group).to_transformers_dict()
    return module.state_dict(), result.T, config


def with_bitsandbytes(recipe, weight):
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit
    from transformers import BitsAndBytesConfig

    module = Linear4bit(
        *weight.shape[::-1], False, None, recipe.nested, recipe.kind, recipe.storage
    )
    module.weight.data = weight.clone()
    module.to("cpu")  # which quantizes
    stored, state = module.state_dict(), module.weight.quant_state
    state.shape = 1, weight.numel()  # its CPU kernel is wrong where a block spans two rows
    result = dequantize_4bit(module.weight.data, state).view_as(weight)
    return stored, result, BitsAndBytesConfig.from_dict(describe(recipe)).to_dict()


if __name__ == "__main__":
    for case in sys.argv[1:] or [case for case in CASES if "actorder" not in case]:
        library = CASES[case][0]
        stored, result, config = globals()[f"with_{library.replace('-', '_')}"](*source(case))
        tensors = {f"{MODULE}.{name}": x for name, x in stored.items()} | {
            "result": sampled(result)
        }
        notes = {"made by": f"{library} {version(library)}", "config": json.dumps(config)}
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, FOLDER / f"{case}.safetensors", notes)
        print(case, notes["made by"])
