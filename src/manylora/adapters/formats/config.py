"""Reads adapter_config.json: the fields that bear on inference, and those that cannot be served."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from manylora.adapters.formats.advice import CONVERT, MERGE, RETRAIN
from manylora.adapters.formats.patterns import look_up
from manylora.adapters.formats.task_heads import (
    ClassifierFields,
    default_head,
    with_classifier_fields,
)
from manylora.adapters.formats.trainers.translate import translate_config
from manylora.spec.errors import AdapterError
from manylora.spec.model.names import EMBEDDING, TensorNames
from manylora.spec.pooling import TaskHead
from manylora.spec.settings import format_size

logger = logging.getLogger("manylora")

MAX_CONFIG_BYTES = 2**20

# Settings that change the answer in a way that is not served: what they are called, and what to do.
_REFUSED = {
    "use_bdlora": ("block-diagonal LoRA", MERGE),
    "kasa_config": ("KaSA", MERGE),
    "layer_replication": ("repeating layers", RETRAIN),
    "arrow_config": ("Arrow routing", RETRAIN),
    "use_qalora": ("QA-LoRA", RETRAIN),
}
# These concern training only, say what the tensors say too, or are read by `translate_config`.
_IGNORED = {
    "auto_mapping",
    "revision",
    "inference_mode",
    "lora_dropout",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "fan_in_fan_out",
    "qalora_group_size",
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "velora_config",
    "monteclora_config",
    "megatron_config",
    "megatron_core",
    "runtime_config",
    "lora_B_layout",
    "unsloth_fused_expert_lora",
    "swift_type",
    *ClassifierFields.__struct_fields__,  # which `parse_config` reads into `task_head`
}
# Values of init_lora_weights. Harmless ones leave the base's weights as they are. Repeatable ones
# subtract a part that follows from those weights alone, and so can be computed again at load.
# Convertible ones subtract a part that depends on data or on chance, so the user must convert them.
_HARMLESS_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_REPEATABLE_INITS = ("pissa", "olora")
_CONVERTIBLE_INITS = ("pissa_niter_", "corda", "astra", "lora_ga")

_Rank = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Tokens = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]  # so the scale is a finite float32


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of PEFT's `LoraConfig` that inference needs, with PEFT's names and defaults."""

    r: _Rank = 8
    lora_alpha: _Alpha = 8.0
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    init_lora_weights: bool | str | None = True
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool | None = False
    use_dora: bool | None = False
    lora_bias: bool | None = False
    trainable_token_indices: _Tokens | dict[str, _Tokens] | None = None
    alora_invocation_tokens: _Tokens | None = None
    target_parameters: list[str] | None = None
    peft_version: str | None = None
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    # The rest is not PEFT's. `translate_config` sets the last two.
    task_head: TaskHead | None = (
        None  # of a classifier or an embedding, before its tensors are read
    )
    from_mlx: bool = False  # whether the tensors have MLX's names and orientation
    expert_b_layouts: dict[str, str] = {}  # Unsloth's order of B's columns, by stacked parameter

    def ranks_and_scales(self, paths: list[str]) -> dict[str, tuple[int, float]]:
        """Each module's rank and scale, by its name as the trainer spelled it."""
        ranks = look_up("rank_pattern", self.rank_pattern or {}, paths)
        alphas = look_up("alpha_pattern", self.alpha_pattern or {}, paths)
        found = {}
        for path in paths:
            rank = ranks.get(path, self.r)
            alpha = alphas.get(path, self.lora_alpha)
            divisor = math.sqrt(rank) if self.use_rslora else rank
            found[path] = rank, alpha / divisor
        return found

    def targets_parameter(self, parameter: str) -> bool:
        """Whether `target_parameters` has this parameter's name, or an ending of it."""
        return any(f".{parameter}".endswith(f".{name}") for name in self.target_parameters or ())

    def saves_whole(self, path: str, names: TensorNames) -> bool:
        """Whether `modules_to_save` names this module, or one that contains it."""
        # Any ending matches, as in PEFT before 0.22: "norm" also names "input_layernorm".
        return any(f"{names.canonical(name)}." in f"{path}." for name in self.modules_to_save or ())

    def token_indices(self, path: str, names: TensorNames) -> list[int]:
        """The retrained tokens of the embedding or the head, in the order of their saved rows."""
        given = self.trainable_token_indices or {}
        by_name = given if isinstance(given, dict) else {EMBEDDING: given}
        for name, ids in by_name.items():
            if path.endswith(names.canonical(name)):
                return ids
        return []

    @property
    def residual(self) -> str:
        """The method, pissa or olora, that took a part out of the base before training, if any."""
        method = str(self.init_lora_weights).lower()
        return method if method in _REPEATABLE_INITS else ""


def read_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error}") from error
    return decode_config(content, str(path))


def decode_config(content: bytes, name: str = "the config") -> Config:
    """Parse the bytes of a config. `name` is what errors call the file."""
    if len(content) > MAX_CONFIG_BYTES:
        raise AdapterError(f"{name} is larger than the limit of {format_size(MAX_CONFIG_BYTES)}.")
    try:
        fields = json.loads(content)  # from bytes, it detects byte order marks and UTF-16
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise AdapterError(f"{name} must hold a JSON object.")
    return parse_config(fields)


def parse_config(fields: Mapping[str, Any]) -> Config:
    """Check the fields of a config, which may be another trainer's. Unknown ones are logged."""
    fields = translate_config(fields)
    kind = fields.get("peft_type")
    if kind is None:
        raise AdapterError(
            "the config has no peft_type, as PEFT's has, and no lora_parameters, as MLX's has. If "
            'the tensors, r and lora_alpha follow PEFT, add "peft_type": "LORA".'
        )
    if kind != "LORA":
        raise AdapterError(
            f"peft_type is {kind!r:.40}, and only 'LORA' is supported. If that is another of "
            f"PEFT's methods: {RETRAIN}"
        )
    for field, (name, remedy) in _REFUSED.items():
        if fields.get(field):
            raise AdapterError(f"the config sets {field}, and {name} is not supported. {remedy}")
    try:
        config = msgspec.convert({**fields, "task_head": None}, Config)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise AdapterError(f"the config holds a wrong value: {error}.") from error
    if config.task_type == "QUESTION_ANS":
        raise AdapterError(
            "task_type is QUESTION_ANS, whose head finds a span of the prompt and is not served. "
            "Serve it with PEFT."
        )
    if head := default_head(config.task_type):
        head = with_classifier_fields(head, fields, "the config")
        config = msgspec.structs.replace(config, task_head=head)
    if config.alora_invocation_tokens and config.task_type != "CAUSAL_LM":
        raise AdapterError(
            "the config sets alora_invocation_tokens, which PEFT looks for only when task_type is "
            "CAUSAL_LM. Set task_type to that."
        )
    if isinstance(config.init_lora_weights, str):
        _check_init(config.init_lora_weights)
    known = {"peft_type", *Config.__struct_fields__, *_REFUSED, *_IGNORED}
    unknown = [field for field, value in fields.items() if value and field not in known]
    if unknown:
        logger.warning("ignoring unknown fields of an adapter's config: %.200r", unknown)
    return config


def _check_init(method: str) -> None:
    """Refuse an initialization that changed the base's weights in a way that cannot be repeated."""
    if method.lower() in (*_HARMLESS_INITS, *_REPEATABLE_INITS):
        return
    found = f"init_lora_weights is {method!r:.40}"
    if method.lower().startswith(_CONVERTIBLE_INITS):
        raise AdapterError(
            f"{found}, so the adapter was trained on base weights that were changed in a way that "
            f"cannot be repeated. {CONVERT}"
        )
    if method == "loftq":
        raise AdapterError(f"{found}, so the adapter was trained on changed base weights. {MERGE}")
    raise AdapterError(
        f"{found}, an unknown method that may have changed the base weights. "
        "If it did not, set the field to true."
    )
