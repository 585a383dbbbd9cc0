"""How a checkpoint's matrices are quantized, from its `quantization_config` alone.

Each supported `quant_method` has a function here that turns its config into *schemes*, which say
how the matrices of the modules that match a pattern are stored. All else is refused by name.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from manylora.spec.errors import ModelError

Config = Mapping[str, Any]
_ALL = ""  # the pattern that matches every module
# The oldest GPTQ and AWQ files name no method, nor do some from bitsandbytes. These keys show it.
_METHOD_BY_KEY = {"w_bit": "awq", "bits": "gptq", "load_in_4bit": "bitsandbytes"}
_PER_TENSOR = (0, 0)  # as a `Scheme.block`
_PER_CHANNEL = (1, 0)
MXFP4_GROUP = 32  # the inputs that share a scale in MXFP4


class Scheme(msgspec.Struct, frozen=True):
    """How one matrix is stored. A size of 0 in `block` or `input_group` is the whole dimension."""

    layout: Literal["fp8", "packed", "gptq", "gptq_v2", "awq", "bitsandbytes", "mxfp4"]
    bits: int
    block: tuple[int, int]  # how many outputs and inputs share a scale
    symmetric: bool = True
    shuffled: bool = False  # act-order: the inputs that share a scale are not side by side
    # Activations stay as they are, or become FP8 with a scale that is computed or is stored.
    inputs: Literal["exact", "dynamic", "static"] = "exact"
    input_group: int = 0  # how many of a token's activations share a computed scale


class Quantization(msgspec.Struct, frozen=True):
    """How a whole model is quantized.

    A pattern is a regular expression for the start of a module's name. The first match counts.
    """

    method: str
    schemes: tuple[tuple[str, Scheme], ...]  # each with its pattern
    # Patterns of modules left in 16 bits. Only dummy weights need them: in files, the tensors tell.
    skipped: tuple[str, ...] = ()
    converted: bool = False  # the files hold 16-bit weights, which become FP8 as they are read

    @property
    def has_scale_groups(self) -> bool:
        """Whether tensor parallelism must cut matrices at large units, so as to split no group.

        A group is neighbouring weights that share a scale. All packed formats count, whatever their
        group size, and FP8 does unless each scale covers whole rows.
        """
        return any(
            scheme.layout != "fp8" or max(scheme.block) > 1 or scheme.input_group > 0
            for _, scheme in self.schemes
        )

    def scheme(self, module: str) -> Scheme | None:
        """The scheme that a module has if it is quantized. Whether it is, the caller must know."""
        return next((each for pattern, each in self.schemes if re.match(pattern, module)), None)

    def covers(self, module: str) -> bool:
        """Whether a module is a projection in a decoder layer that the config does not skip.

        It says which modules to quantize where no stored tensor tells: with dummy weights, and when
        16-bit weights are converted. A scheme's pattern alone may match every module.
        """
        skipped = any(re.match(pattern, module) for pattern in self.skipped)
        projection = module.endswith(("_proj", "_proj_with_mqa", "_qkv", "_z", "_qkvz"))
        return module.startswith("model.layers.") and projection and not skipped


def choose_quantization(stored: Quantization | None, asked: str | None) -> Quantization | None:
    """Reconcile the checkpoint's quantization with the method that --quantization asks for."""
    if asked is None or (stored and stored.method == asked):
        return stored
    if stored:
        raise ModelError(
            f"--quantization is {asked!r}, but this checkpoint is quantized already, as "
            f"{stored.method!r}. Leave the option out."
        )
    if asked != "fp8":
        raise ModelError(
            f"--quantization is {asked!r}, but this checkpoint is not quantized, and only 'fp8' "
            "can be made while loading."
        )
    scheme = Scheme("fp8", 8, _PER_CHANNEL, inputs="dynamic")
    return Quantization("fp8", ((_ALL, scheme),), converted=True)


def parse_quantization(config: Config) -> Quantization:
    """Read a `quantization_config`, or raise a `ModelError` that names what is not supported."""
    try:
        config = {key: value for key, value in config.items() if value is not None}
        _refuse_modelopt(config)
        implied = next((method for key, method in _METHOD_BY_KEY.items() if key in config), None)
        method = _one_of(config, "quant_method", *_METHODS, default=implied)
        schemes, skipped = _METHODS[method](config)
        for key in ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules"):
            skipped += [rf"(.*\.)?{re.escape(name)}(\.|$)" for name in config.get(key, ())]
        for pattern in (*dict(schemes), *skipped):
            re.compile(pattern)  # a bad one is refused now, and not while the weights load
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


_Rules = tuple[list[tuple[str, Scheme]], list[str]]  # `Quantization.schemes` and `.skipped`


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
        bits = _one_of(fields, "bits", 4, 8)
        block = _block((1, fields.get("group_size", -1)))
        shuffled = bool(fields.get("desc_act") and block[1])
        return Scheme(layout, bits, block, bool(fields.get("sym", True)), shuffled)

    # GPTQModel's `dynamic` maps patterns to changed fields. A pattern after "-:" is skipped.
    overrides = []
    skipped = []
    for pattern, changes in config.get("dynamic", {}).items():
        if pattern.startswith("-:"):
            skipped.append(pattern.removeprefix("-:"))
        else:
            overrides.append((pattern.removeprefix("+:"), scheme({**config, **changes})))
    return [*overrides, (_ALL, scheme(config))], skipped


def _awq(config: Config) -> _Rules:
    for key in ("version", "format", "checkpoint_format"):
        _one_of(config, key, "gemm", default="gemm")
    if config.get("backend") == "llm-awq":
        raise ModelError("quantization_config: backend 'llm-awq' is not supported.")
    bits = _one_of(config, "w_bit" if "w_bit" in config else "bits", 4)
    block = _block((1, config.get("q_group_size") or config["group_size"]))
    return [(_ALL, Scheme("awq", bits, block, symmetric=False))], []


def _bitsandbytes(config: Config) -> _Rules:
    """The block size here is nominal: each stored matrix has its own, and its table of values."""
    if not config.get("load_in_4bit"):
        raise ModelError("bitsandbytes' LLM.int8 (load_in_8bit) is not supported; 4 bits are.")
    _one_of(config, "bnb_4bit_quant_type", "nf4", "fp4", default="fp4")
    return [(_ALL, Scheme("bitsandbytes", 4, (1, 64)))], []


def _mxfp4(config: Config) -> _Rules:
    """transformers quantizes only the routed experts in this format."""
    return [(r".*\.experts\.", Scheme("mxfp4", 4, (1, MXFP4_GROUP)))], []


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
        """A target is the class Linear, a regular expression after "re:", or a module's name."""
        if name == "Linear":
            return _ALL
        if name.startswith("re:"):
            return name.removeprefix("re:")
        return f"{re.escape(name)}$"

    # In compressed-tensors a name wins over a regular expression, and that over the class.
    order = sorted(targets, key=lambda name: (name == "Linear", name.startswith("re:"), name))
    schemes = [(pattern(name), targets[name]) for name in order]
    return schemes, [pattern(name) for name in config.get("ignore", ())]


def _config_group(group: Config) -> Scheme:
    """The scheme of one entry in compressed-tensors' `config_groups`."""
    stored = _one_of(group, "format", "float-quantized", "naive-quantized", "pack-quantized")
    _refuse(group, "output_activations")
    weights = group["weights"]
    inputs = group.get("input_activations")
    strategy = _one_of(weights, "strategy", "tensor", "channel", "group", "block", of="weights")
    if strategy == "tensor":
        block = _PER_TENSOR
    elif strategy == "channel":
        block = _PER_CHANNEL
    elif strategy == "group":
        block = _block((1, weights["group_size"]))
    else:
        block = _block(weights["block_structure"])

    if stored == "pack-quantized":
        _refuse(group, "input_activations")
        _one_of(weights, "type", "int", of="packed weights")
        _one_of(weights, "strategy", "tensor", "channel", "group", of="packed weights")
        bits = _one_of(weights, "num_bits", 4, 8, of="weights")
        shuffled = weights.get("actorder") in (True, "group", "dynamic")
        return Scheme("packed", bits, block, bool(weights.get("symmetric", True)), shuffled)

    in_fp8 = ["weights", "input_activations"] if inputs else ["weights"]
    for name in in_fp8:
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
    """Return the field `key` if it is one of `known`, ignoring case, and else refuse it.

    `of` names the part of the config for the message.
    """
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        name = f"{key} {value!r} for {of}" if of else f"{key} {value!r}"
        others = ", ".join(map(repr, known))
        raise ModelError(f"quantization_config: {name} is not supported, only {others}.")
    return known[known.index(value)]  # ours, since a config's 8.0 or 1 also equals 8 or True


def _refuse(config: Config, *keys: str) -> None:
    """Refuse a config that sets any of these fields."""
    for key in keys:
        if config.get(key):
            raise ModelError(f"quantization_config: {key} is not supported in this format.")


def _block(sizes: Any) -> tuple[int, int]:
    """Check a config's (outputs, inputs), whose -1 for a whole dimension becomes our 0."""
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
    "mxfp4": _mxfp4,
}
