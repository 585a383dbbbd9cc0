"""How a checkpoint's matrices are quantized, from its `quantization_config` alone."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from manylora.spec.errors import ModelError

Config = Mapping[str, Any]
_ALL = ""  # as a pattern


class Scheme(msgspec.Struct, frozen=True):
    """One matrix's storage. In a block or a group, a size of 0 stands for all there are."""

    layout: Literal["fp8", "packed", "gptq", "gptq_v2", "awq", "bitsandbytes"]
    bits: int
    block: tuple[int, int]  # the outputs and inputs that share a scale
    symmetric: bool = True
    shuffled: bool = False  # the inputs of a group are not side by side
    inputs: Literal["exact", "dynamic", "static"] = "exact"  # the last two are rounded to FP8
    input_group: int = 0


class Quantization(msgspec.Struct, frozen=True):
    """Patterns match the start of a module's name, and the first that matches counts."""

    method: str
    schemes: tuple[tuple[str, Scheme], ...]
    skipped: tuple[str, ...] = ()  # for made-up weights only: in files, the tensors tell
    converted: bool = False  # the files hold 16-bit weights, which become FP8 as they are read

    def scheme(self, module: str) -> Scheme | None:
        return next((each for pattern, each in self.schemes if re.match(pattern, module)), None)

    def covers(self, module: str) -> bool:
        """Whether it is one of the layers' projections that the config means to be quantized."""
        skipped = any(re.match(pattern, module) for pattern in self.skipped)
        projection = module.endswith(("_proj", "_proj_with_mqa"))
        return module.startswith("model.layers.") and projection and not skipped


def choose_quantization(own: Quantization | None, asked: str | None) -> Quantization | None:
    if asked is None or (own and own.method == asked):
        return own
    if own:
        raise ModelError(
            f"--quantization is {asked!r}, but this checkpoint is quantized already, as "
            f"{own.method!r}. Leave the option out."
        )
    if asked != "fp8":
        raise ModelError(
            f"--quantization is {asked!r}, but this checkpoint is not quantized, and only 'fp8' "
            "can be made while loading."
        )
    return Quantization("fp8", ((_ALL, Scheme("fp8", 8, (1, 0), inputs="dynamic")),), (), True)


def parse_quantization(config: Config) -> Quantization:
    # The oldest GPTQ and AWQ files name no method, nor do some from bitsandbytes.
    marks = {"w_bit": "awq", "bits": "gptq", "load_in_4bit": "bitsandbytes"}
    try:
        config = {key: value for key, value in config.items() if value is not None}
        _refuse_modelopt(config)
        implied = next((method for key, method in marks.items() if key in config), None)
        method = _one_of(config, "quant_method", *_METHODS, default=implied)
        schemes, skipped = _METHODS[method](config)
        for key in ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules"):
            skipped += [rf"(.*\.)?{re.escape(name)}(\.|$)" for name in config.get(key, ())]
        for pattern in (*dict(schemes), *skipped):
            re.compile(pattern)
    except KeyError as error:
        raise ModelError(f"quantization_config has no {error.args[0]!r}.") from error
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise ModelError(f"quantization_config holds a value of the wrong kind: {error}") from error
    return Quantization(method, tuple(schemes), tuple(skipped))


def _refuse_modelopt(config: Config) -> None:
    """Recognize ModelOpt in hf_quant_config.json, or in the form that it gives config.json."""
    # The file nests its fields under "quantization", and its oldest form names no producer.
    fields = config.get("quantization", config)
    if "quant_algo" in fields or str(config.get("quant_method")).lower().startswith("modelopt"):
        raise ModelError(
            f"this checkpoint was quantized by NVIDIA ModelOpt (quant_algo "
            f"{fields.get('quant_algo')!r}), whose format is not supported. Use a checkpoint in "
            f"one of {', '.join(_METHODS)}, or the 16-bit one with --quantization fp8."
        )


_Rules = tuple[list[tuple[str, Scheme]], list[str]]  # the schemes, and what is skipped


def _fp8(config: Config) -> _Rules:
    _one_of(config, "fmt", "e4m3", default="e4m3")
    inputs = _one_of(config, "activation_scheme", "dynamic", "static", default="dynamic")
    block = _block(config.get("weight_block_size") or (1, -1))
    group = block[1] if inputs == "dynamic" else 0
    return [(_ALL, Scheme("fp8", 8, block, inputs=inputs, input_group=group))], []


def _gptq(config: Config) -> _Rules:
    _refuse(config, "is_marlin_format", "adapter", "rotation")
    _one_of(config, "pack_dtype", "int32", default="int32")
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    layout = _one_of(config, key, "gptq", "gptq_v2", default="gptq")

    def scheme(fields: Config) -> Scheme:
        bits, block = _one_of(fields, "bits", 4, 8), _block((1, fields.get("group_size", -1)))
        shuffled = bool(fields.get("desc_act") and block[1])
        return Scheme(layout, bits, block, bool(fields.get("sym", True)), shuffled)

    dynamic = config.get("dynamic", {})
    overrides = [
        (pattern.removeprefix("+:"), scheme({**config, **changes}))
        for pattern, changes in dynamic.items()
        if not pattern.startswith("-:")
    ]
    return [*overrides, (_ALL, scheme(config))], [x[2:] for x in dynamic if x.startswith("-:")]


def _awq(config: Config) -> _Rules:
    for key in ("version", "format", "checkpoint_format"):
        _one_of(config, key, "gemm", default="gemm")
    if config.get("backend") == "llm-awq":
        raise ModelError("quantization_config: backend 'llm-awq' is not supported.")
    bits = _one_of(config, "w_bit" if "w_bit" in config else "bits", 4)
    block = _block((1, config.get("q_group_size") or config["group_size"]))
    return [(_ALL, Scheme("awq", bits, block, symmetric=False))], []


def _bitsandbytes(config: Config) -> _Rules:
    """Each matrix carries its own table and block size."""
    if not config.get("load_in_4bit"):
        raise ModelError("bitsandbytes' LLM.int8 (load_in_8bit) is not supported; 4 bits are.")
    _one_of(config, "bnb_4bit_quant_type", "nf4", "fp4", default="fp4")
    return [(_ALL, Scheme("bitsandbytes", 4, (1, 64)))], []


def _compressed_tensors(config: Config) -> _Rules:
    if config.get("sparsity_config", {}).get("format", "dense") != "dense":
        _refuse(config, "sparsity_config")
    _refuse(config, "transform_config")
    targets = {
        target: _config_group({**group, "format": group.get("format") or config.get("format")})
        for group in config.get("config_groups", {}).values()
        for target in group["targets"]
    }
    if "Embedding" in targets:
        raise ModelError("quantization_config: a quantized Embedding is not supported.")

    def pattern(name: str) -> str:
        exact = _ALL if name == "Linear" else f"{re.escape(name)}$"
        return name[3:] if name.startswith("re:") else exact

    # As the library has it: names come first, then patterns, then the class.
    order = sorted(targets, key=lambda name: (name == "Linear", name.startswith("re:"), name))
    return [(pattern(x), targets[x]) for x in order], [*map(pattern, config.get("ignore", ()))]


def _config_group(group: Config) -> Scheme:
    stored = _one_of(group, "format", "float-quantized", "naive-quantized", "pack-quantized")
    _refuse(group, "output_activations")
    weights, inputs = group["weights"], group.get("input_activations")
    strategy = _one_of(weights, "strategy", "tensor", "channel", "group", "block", of="weights")
    block = {"tensor": (0, 0), "channel": (1, 0)}.get(strategy) or _block(
        weights["block_structure"] if strategy == "block" else (1, weights["group_size"])
    )
    if stored == "pack-quantized":
        _refuse(group, "input_activations")
        _one_of(weights, "type", "int", of="packed weights")
        _one_of(weights, "strategy", "tensor", "channel", "group", of="packed weights")
        bits = _one_of(weights, "num_bits", 4, 8, of="weights")
        shuffled = weights.get("actorder") in (True, "group", "dynamic")
        return Scheme("packed", bits, block, bool(weights.get("symmetric", True)), shuffled)
    for name in ("weights", "input_activations")[: 1 + bool(inputs)]:
        _one_of(group[name], "type", "float", of=name)
        _one_of(group[name], "num_bits", 8, of=name)
        _one_of(group[name], "symmetric", True, default=True, of=name)
    if not inputs:
        return Scheme("fp8", 8, block)
    if not inputs.get("dynamic"):
        _one_of(inputs, "strategy", "tensor", of="static input_activations")
        return Scheme("fp8", 8, block, inputs="static")
    strategy = _one_of(inputs, "strategy", "tensor", "token", "group", of="input_activations")
    _, size = _block((1, inputs["group_size"] if strategy == "group" else -1))
    return Scheme("fp8", 8, block, inputs="dynamic", input_group=size)


def _one_of(config: Config, key: str, *known: Any, default: Any = None, of: str = "") -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        name, others = f"{key} {value!r}" + f" for {of}" * bool(of), ", ".join(map(repr, known))
        raise ModelError(f"quantization_config: {name} is not supported, only {others}.")
    return known[known.index(value)]


def _refuse(config: Config, *keys: str) -> None:
    for key in filter(config.get, keys):
        raise ModelError(f"quantization_config: {key} is not supported in this format.")


def _block(sizes: Any) -> tuple[int, int]:
    outputs, inputs = sizes
    for size in sizes:
        if type(size) is not int or (size < 1 and size != -1):
            raise ModelError(f"quantization_config: {size!r} is no size for a group or a block.")
    return max(outputs, 0), max(inputs, 0)


_METHODS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
}
