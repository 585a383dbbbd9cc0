"""Writes a model in each quantized format, and beside it the weights that the files stand for.

It shares no code with the readers. tests/checkpoint/test_libraries.py holds it to the bytes that
the formats' own libraries write.
"""

import json
import shutil
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

CT, BNB = "compressed-tensors", "bitsandbytes"


@dataclass(frozen=True)
class Recipe:
    method: str
    bits: int = 4
    group: int = 32  # inputs that share a scale; -1 for all
    height: int = 1  # FP8: outputs that share a scale; -1 for all
    inputs: str | None = None  # FP8: "dynamic" or "static" rounding
    input_scale: float = 1 / 16  # a static one is not measured: inputs past 448 times it are cut
    kind: str = "int"  # or "float" for FP8, "nf4", "fp4"
    symmetric: bool = True
    shuffled: str | None = None  # "alike" for modules with the same input, or "apart"
    v2: bool = False  # GPTQ's zeros as they are, not less one
    nested: bool = False  # bitsandbytes' double quantization
    storage: torch.dtype = torch.uint8
    skip: tuple = ()  # the last parts of the names of modules that stay as they are
    head: bool = False
    down: dict | None = None  # the fields in which down_proj differs
    kv_scales: bool = False


def _fp8(method, height, group, inputs, **fields):
    return Recipe(method, 8, group, height, inputs, kind="float", **fields)


FORMATS = {
    "fp8-tensor": _fp8("fp8", -1, -1, "dynamic"),  # q, k and v each have a scale of their own
    "fp8-static": _fp8("fp8", -1, -1, "static", kv_scales=True),
    "fp8-block": _fp8("fp8", 128, 128, "dynamic"),
    "fp8-small-blocks": _fp8("fp8", 48, 32, "dynamic"),
    "fbgemm": _fp8("fbgemm_fp8", 1, -1, "dynamic"),
    "ct-fp8-static": _fp8(CT, -1, -1, "static"),
    "ct-fp8-channel": _fp8(CT, 1, -1, "dynamic"),
    "ct-fp8-block": _fp8(CT, 32, 32, "dynamic"),
    "ct-fp8-weights": _fp8(CT, 1, -1, None),
    "ct-fp8-tensor-weights": _fp8(CT, -1, -1, None),  # the same, without any rounding of inputs
    "ct-fp8-block-weights": _fp8(CT, 48, 32, None, head=True),
    "ct-w4": Recipe(CT),
    "ct-w4-asymmetric": Recipe(CT, symmetric=False),
    "ct-w4-actorder": Recipe(CT, shuffled="alike"),
    "ct-w8": Recipe(CT, 8, -1),
    "ct-mixed": Recipe(CT, down={"bits": 8, "group": -1, "kind": "float"}),
    "gptq-4": Recipe("gptq"),
    "gptq-4-asymmetric": Recipe("gptq", symmetric=False),
    "gptq-4-v2": Recipe("gptq", symmetric=False, v2=True),
    "gptq-4-channel": Recipe("gptq", group=-1),
    "gptq-4-desc-act": Recipe("gptq", symmetric=False, shuffled="alike"),
    "gptq-4-desc-act-apart": Recipe("gptq", shuffled="apart"),
    "gptq-8": Recipe("gptq", 8, symmetric=False),
    "gptq-dense-k": Recipe("gptq", skip=("k_proj",)),
    "gptq-head": Recipe("gptq", head=True),
    "gptq-dynamic": Recipe("gptq", down={"bits": 8, "group": 16}),
    "awq": Recipe("awq", symmetric=False),
    "nf4": Recipe(BNB, group=64, kind="nf4"),
    "nf4-double": Recipe(BNB, group=64, kind="nf4", nested=True, storage=torch.bfloat16),
    "fp4": Recipe(BNB, group=64, kind="fp4"),
}


def quantize_model(base, out, name, **overrides):
    """The quantized folder and the dequantized one, inside `out`. Overrides are of `Recipe`."""
    recipe, base = replace(FORMATS[name], **overrides), Path(base)
    config, tensors = json.loads((base / "config.json").read_text()), {}
    for file in base.glob("model*.safetensors"):
        tensors |= load_file(file)
    if recipe.head:
        config["tie_word_embeddings"] = False
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    plain = {key: tensor.float() for key, tensor in tensors.items()}
    for module in [key.removesuffix(".weight") for key in tensors if key.endswith(".weight")]:
        last = module.rpartition(".")[2]
        projection = ("_proj" in last and "norm" not in last) or last in ("w1", "w2", "w3")
        if recipe.head if last == "lm_head" else projection and last not in recipe.skip:
            own = replace(recipe, **recipe.down or {}) if last in ("down_proj", "w2") else recipe
            stored, plain[f"{module}.weight"] = write(tensors.pop(f"{module}.weight"), own, module)
            tensors |= {f"{module}.{key}": tensor for key, tensor in stored.items()}
        if recipe.kv_scales and last == "o_proj":
            tensors |= {module.replace(last, f"{x}_scale"): torch.tensor(0.02) for x in "kv"}
    float32 = {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    return (
        _save(
            base,
            Path(out, "quantized"),
            tensors,
            config | {"quantization_config": describe(recipe)},
        ),
        _save(base, Path(out, "dequantized"), plain, config | float32),
    )


def _save(base, folder, tensors, config):
    folder.mkdir(parents=True)
    for file in base.iterdir():
        if file.is_file() and "safetensors" not in file.name:
            shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def describe(recipe):
    """The `quantization_config`."""
    skipped = [*recipe.skip, *["lm_head"] * (not recipe.head)]
    down = recipe.down and replace(recipe, **recipe.down)
    if recipe.method == CT:
        groups = {"group_0": _config_group(recipe, "Linear")}
        groups |= {"group_1": _config_group(down, "re:.*down_proj")} if down else {}
        fields = {
            "format": "mixed-precision" if down else groups["group_0"]["format"],
            "config_groups": groups,
            "ignore": [f"re:.*{name}" for name in skipped],
            "quantization_status": "compressed",
        }
    elif recipe.method == "gptq":
        dynamic = {f"-:.*{name}": {} for name in recipe.skip}
        dynamic |= {"+:.*down_proj": {"bits": down.bits, "group_size": down.group}} if down else {}
        fields = {
            "bits": recipe.bits,
            "group_size": recipe.group,
            "sym": recipe.symmetric,
            "desc_act": bool(recipe.shuffled),
            "checkpoint_format": "gptq_v2" if recipe.v2 else "gptq",
            "lm_head": recipe.head,
            "dynamic": dynamic or None,
        }
    elif recipe.method == BNB:
        fields = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": recipe.kind,
            "bnb_4bit_use_double_quant": recipe.nested,
            "bnb_4bit_quant_storage": str(recipe.storage).removeprefix("torch."),
            "llm_int8_skip_modules": skipped,
        }
    elif recipe.method == "awq":
        fields = {"bits": 4, "group_size": recipe.group, "zero_point": True, "version": "gemm"}
        fields["modules_to_not_convert"] = skipped
    else:
        fields = {"activation_scheme": recipe.inputs, "modules_to_not_convert": skipped}
        fields["weight_block_size"] = [recipe.height, recipe.group] if recipe.group > 0 else None
    return {"quant_method": recipe.method} | fields


def _config_group(recipe, target):
    weights = {"num_bits": recipe.bits, "type": recipe.kind, "symmetric": recipe.symmetric}
    inputs = recipe.inputs and weights | {"dynamic": recipe.inputs == "dynamic"}
    if recipe.group < 0:
        weights["strategy"] = "tensor" if recipe.height < 0 else "channel"
    elif recipe.height == 1:
        weights |= {"strategy": "group", "group_size": recipe.group}
    else:
        weights |= {"strategy": "block", "block_structure": [recipe.height, recipe.group]}
    if recipe.shuffled:
        weights["actorder"] = "group"
    if recipe.inputs == "dynamic" and recipe.group > 0:
        inputs |= {"strategy": "group", "group_size": recipe.group}
    elif recipe.inputs:
        inputs["strategy"] = "token" if recipe.inputs == "dynamic" else "tensor"
    stored = "pack-quantized" if recipe.kind == "int" else "float-quantized"
    return {"targets": [target], "format": stored, "weights": weights, "input_activations": inputs}


def write(weight, recipe, module=""):
    """One module's tensors by their names within it, and the float32 weight that they stand for."""
    writer = {"int": _integers, "float": _floats}.get(recipe.kind, _table)
    return writer(weight.float(), recipe, module)


def _floats(weight, recipe, module):
    outputs, inputs = weight.shape
    height = outputs if recipe.height < 0 else recipe.height
    width = inputs if recipe.group < 0 else recipe.group
    scales = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0].clamp(1e-9)
    inverse = recipe.method == "fp8" and recipe.inputs == "dynamic"  # as transformers writes them
    scales = 1 / (448 / scales) if inverse else scales / 448
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:outputs, :inputs]
    codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    one = (1,) if recipe.method == CT else ()
    scales = scales.reshape(one) if recipe.height < 0 and not inverse else scales
    stored = {"weight": codes, "weight_scale" + "_inv" * inverse: scales}
    if recipe.inputs == "static":
        stored["input_scale"] = torch.full(one, recipe.input_scale)
    return stored, codes.float() * each


def fit(weight, recipe, module=""):
    """Each input's group, and the scales and zeros of whichever clipping loses least."""
    inputs, top = weight.shape[1], 2**recipe.bits - 1
    width, order = inputs if recipe.group < 0 else recipe.group, torch.arange(inputs)
    if recipe.shuffled:
        name = module if recipe.shuffled == "apart" else module.rpartition(".")[0]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        order = torch.randperm(inputs, generator=generator)
    values = F.pad(weight[:, order], (0, -inputs % width)).unflatten(1, (-1, width))
    low, high = values.amin(2, True).clamp(max=0), values.amax(2, True).clamp(min=0)
    if recipe.symmetric:
        low = -(high := torch.maximum(high, -low))
    dtype, tries = torch.bfloat16 if recipe.method == CT else torch.float16, []
    for clip in (1, 0.95, 0.9, 0.85, 0.8):
        scales = (clip * (high - low) / top).clamp(1e-6).to(dtype).float()
        zeros = (-clip * low / scales).round().clamp(0, top)
        zeros = torch.full_like(zeros, (top + 1) / 2) if recipe.symmetric else zeros
        kept = (values / scales).round_().clamp_(-zeros, top - zeros).mul_(scales)
        tries.append((kept.sub_(values).square_().sum(2, True), scales, zeros))
    losses, scales, zeros = (torch.cat(each, 2) for each in zip(*tries, strict=True))
    scales, zeros = (x.gather(2, losses.argmin(2, True))[..., 0] for x in (scales, zeros))
    return order.argsort() // width, scales.to(dtype), zeros


def _integers(weight, recipe, module):
    groups, scales, zeros = fit(weight, recipe, module)
    bits, each, zero = recipe.bits, scales.float()[:, groups], zeros[:, groups]
    codes = ((weight / each).round() + zero).clamp(0, 2**bits - 1)
    if recipe.method == CT:
        stored = {"weight_packed": _words(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor(weight.shape)
        stored |= {} if recipe.symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
        stored |= {"weight_g_idx": groups.int()} if recipe.shuffled else {}
    elif recipe.method == "awq":
        places = [0, 16, 4, 20, 8, 24, 12, 28]
        stored = {"qweight": _words(codes.T, 4, places), "qzeros": _words(zeros.T, 4, places)}
        stored["scales"] = scales.T
    else:
        qzeros = _words(zeros.T, bits) - (0 if recipe.v2 else _words(torch.ones(32 // bits), bits))
        stored = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
        stored["g_idx"] = groups.int()
    return stored, (codes - zero) * each


def _words(codes, bits, places=None):
    places = torch.tensor(places or range(0, 32, bits))
    codes = F.pad(codes.long(), (0, -codes.shape[-1] % len(places)))
    return (codes.unflatten(-1, (-1, len(places))) << places).sum(-1).int()


def _table(weight, recipe, module):
    if recipe.kind == "fp4":
        half = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
        table = torch.cat([half, 0 - half])
    else:  # quantiles of the normal distribution: seven below zero and eight above
        above, below = (torch.linspace(0.9677083, 0.5, n).double() for n in (9, 8))
        table = torch.cat([-torch.special.ndtri(below), torch.special.ndtri(above[:-1]).flip(0)])
        table = table.float() / table.float().max() + 0
    codes, absmax = _blockwise(weight.flatten(), table, recipe.group)
    packed = (codes[::2] << 4 | codes[1::2]).view(recipe.storage)[:, None]
    stored = {"weight": packed, "weight.absmax": absmax, "weight.quant_map": table}
    state = {"quant_type": recipe.kind, "blocksize": recipe.group, "dtype": "float32"}
    state["shape"] = weight.shape
    if recipe.nested:
        edges = [torch.linspace(0.1, 1, 2**i + 1) for i in range(7)]
        half = torch.cat([10 ** (i - 6) * ((x[1:] + x[:-1]) / 2) for i, x in enumerate(edges)])
        inner, offset = torch.cat([half, -half, torch.tensor([0, 1])]).sort()[0], absmax.mean()
        small, outer = _blockwise(absmax - offset, inner, 256)
        stored |= {"weight.absmax": small, "weight.nested_absmax": outer}
        stored["weight.nested_quant_map"] = inner
        state |= {"nested_blocksize": 256, "nested_dtype": "float32"}
        state["nested_offset"] = offset.item()
        absmax = inner[small.int()] * outer.repeat_interleave(256)[: len(small)] + offset
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    stored[f"weight.quant_state.bitsandbytes__{recipe.kind}"] = text
    each = absmax.repeat_interleave(recipe.group)[: len(codes)]
    return stored, (table[codes.int()] * each).view_as(weight)


def _blockwise(values, table, size):
    blocks = F.pad(values, (0, -len(values) % size)).view(-1, size)
    absmax, (rising, order) = blocks.abs().amax(1), table.sort(stable=True)
    scaled = (blocks / absmax[:, None].clamp(1e-30)).flatten()[: len(values)]
    return order[torch.bucketize(scaled, (rising[1:] + rising[:-1]) / 2)].byte(), absmax
