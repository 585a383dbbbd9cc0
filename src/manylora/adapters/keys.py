"""What each tensor in PEFT's file is for. One that has no use here is refused."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from manylora.adapters.config import MERGE, Config
from manylora.adapters.tensors import SAVE_AGAIN
from manylora.spec.errors import AdapterError
from manylora.spec.sites import EMBEDDING

# What PEFT, torch.compile, DDP, FSDP and activation checkpointing add to a module's path.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^(base_model\.model\.|module\.)+")
_ADAPTER_NAME = re.compile(r"\.default(?=\.weight$|$)")

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_MATRIX = re.compile(r"(.+?)(?:\.base_layer)?\.weight")
_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed$|monteclora_sampler\.)")
_REFUSED = (
    (r"\.lora_magnitude_vector", "a DoRA magnitude (use_dora)"),
    (r"\.lora_B\.(default\.)?bias$", "a LoRA bias (lora_bias)"),
    (r"\.bias$", "a trained bias (the config's bias)"),
    (r"\.trainable_tokens_delta", "retrained tokens (trainable_token_indices)"),
)


@dataclass
class Roles:
    """Keys of the file, by the path of their module."""

    a: dict[str, str] = field(default_factory=dict)
    b: dict[str, str] = field(default_factory=dict)
    base: dict[str, str] = field(default_factory=dict)  # whole matrices, to compare with the base's


def assign_roles(keys: Iterable[str], modules: Collection[str], config: Config) -> Roles:
    roles = Roles()
    for key in sorted(keys):
        name = _ADAPTER_NAME.sub("", _PREFIXES.sub("", _WRAPPERS.sub("", key)))
        if _TRAINING_ONLY.search(name):  # VeLoRA's and MonteCLoRA's, which PEFT too leaves unused
            continue
        if factor := _FACTOR.fullmatch(name):
            path, role = factor[1], roles.a if "A" in factor.group(2, 3) else roles.b
            if path not in modules or (path == EMBEDDING) != bool(factor[3]):
                raise AdapterError(
                    f"{key!r:.200} fits no module of this model. {config.base_advice}"
                )
        elif (
            (matrix := _MATRIX.fullmatch(name))
            and matrix[1] in modules
            and not config.saves_whole(matrix[1])
        ):
            path, role = matrix[1], roles.base
        else:
            raise _refusal(key, name, config)
        if (first := role.setdefault(path, key)) != key:
            raise AdapterError(f"{first!r:.200} and {key!r:.200} name one tensor. Keep one.")
    _check_pairs(roles)
    return roles


def describe(path: str, tensor: str = "") -> str:
    """Name a module, or a tensor of it, as in "q_proj.lora_A in layer 0"."""
    name = ".".join(filter(None, (path.rpartition(".")[2], tensor)))
    layer = re.search(r"\.layers\.(\d+)\.", path)
    return f"{name} in layer {layer[1]}" if layer else name


def _refusal(key: str, name: str, config: Config) -> AdapterError:
    if config.saves_whole(name):
        what = "a whole trained module (modules_to_save)"
    else:
        kinds = (what for pattern, what in _REFUSED if re.search(pattern, name))
        what = next(kinds, "something other than a LoRA factor")
    return AdapterError(f"{key!r:.200} holds {what}, which is not supported. {MERGE}")


def _check_pairs(roles: Roles) -> None:
    if lone := sorted(roles.a.keys() ^ roles.b.keys()):
        has, lacks = "AB" if lone[0] in roles.a else "BA"
        raise AdapterError(
            f"{describe(lone[0])} has lora_{has} but no lora_{lacks}. Save the adapter again."
        )
    if not roles.a:
        raise AdapterError(f"the file holds no LoRA tensors. {SAVE_AGAIN}")
