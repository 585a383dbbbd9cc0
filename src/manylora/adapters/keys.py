"""What each tensor in PEFT's file is for. One that has no use here is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from manylora.adapters.config import MERGE, Config
from manylora.adapters.pacing import paced
from manylora.adapters.tensors import SAVE_AGAIN
from manylora.spec.errors import AdapterError
from manylora.spec.sites import EMBEDDING, HEAD, Sites

ENDS = (EMBEDDING, HEAD)
ADDED_ROWS = {"input_embeddings": EMBEDDING, "output_embeddings": HEAD}  # new_embeddings' keys

# What PEFT, torch.compile, DDP, FSDP and activation checkpointing add to a module's path.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^(base_model\.model\.|module\.)+")
_ADAPTER_NAME = re.compile(r"\.default(?=\.weight$|\.bias$|$)")

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_MAGNITUDE = re.compile(r"(.+)\.lora_magnitude_vector(?:\.weight)?")
_LORA_BIAS = re.compile(r"(.+)\.lora_B\.bias")
_TOKENS = re.compile(r"(.+?)(?:\.base_layer)?\.token_adapter\.trainable_tokens_delta")
_WHOLE = re.compile(
    r"(.+?)((?:\.(?:base_layer|token_adapter|original_module|modules_to_save))*)\.(weight|bias)"
)
_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed$|monteclora_sampler\.)")


@dataclass
class Roles:
    """Keys of the file, by the path of their module."""

    a: dict[str, str] = field(default_factory=dict)
    b: dict[str, str] = field(default_factory=dict)
    magnitudes: dict[str, str] = field(default_factory=dict)
    lora_biases: dict[str, str] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict)  # the rows of trainable_token_indices
    added: dict[str, str] = field(default_factory=dict)  # rows that follow the base's
    # Whole parameters, by path and "weight" or "bias". PEFT loads `own` ones (modules_to_save)
    # into a copy of the module. The `base` ones overwrite the model's, and so what is tied to it.
    own: dict[tuple[str, str], str] = field(default_factory=dict)
    base: dict[tuple[str, str], str] = field(default_factory=dict)

    def whole(self, kind: str) -> dict[str, str]:
        """The weights or the biases that take effect."""
        return {path: key for (path, its), key in (self.base | self.own).items() if its == kind}


def assign_roles(tensors: Mapping[str, Tensor], sites: Sites, tied: bool, config: Config) -> Roles:
    roles = Roles()
    copied_together = tied and config.ensure_weight_tying and any(map(config.saves_whole, ENDS))
    for key in paced(sorted(tensors)):
        name = _ADAPTER_NAME.sub("", _PREFIXES.sub("", _WRAPPERS.sub("", key)))
        if _TRAINING_ONLY.search(name):  # VeLoRA's and MonteCLoRA's, which PEFT too leaves unused
            continue
        if found := _adapter_role(name, roles, sites):
            role, path, fits = found
            if not fits:
                raise AdapterError(
                    f"{key!r:.200} fits no module of this model. {config.base_advice}"
                )
            if (first := role.setdefault(path, key)) != key:
                raise _twice(first, key)
        elif (whole := _WHOLE.fullmatch(name)) and _has_parameter(sites, whole[1], whole[3]):
            path, wrapper, kind = whole.groups()
            copied = config.saves_whole(path) or (copied_together and path in ENDS)
            own = "modules_to_save" in wrapper or (copied and not wrapper)
            # With save_embedding_layers, PEFT writes a copied module under two names.
            first = (roles.own if own else roles.base).setdefault((path, kind), key)
            if first != key and not same(tensors[first], tensors[key]):
                raise _twice(first, key)
        else:
            raise AdapterError(
                f"{key!r:.200} is neither a LoRA tensor nor a parameter of this model. "
                f"If inference does not need it, remove it. Else: {config.base_advice}"
            )
    _check_complete(roles, config)
    return roles


def describe(path: str, tensor: str = "") -> str:
    """Name a module, or a tensor of it, as in "q_proj.lora_A in layer 0"."""
    name = ".".join(filter(None, (path.rpartition(".")[2], tensor)))
    layer = re.search(r"\.layers\.(\d+)\.", path)
    return f"{name} in layer {layer[1]}" if layer else name


def same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other.to(one.device))


def _adapter_role(name: str, roles: Roles, sites: Sites) -> tuple[dict[str, str], str, bool] | None:
    """For a tensor that only adapters have: its role, its module, and whether that can have it."""
    if found := _FACTOR.fullmatch(name):
        fits = found[1] in sites.modules and (found[1] == EMBEDDING) == bool(found[3])
        return roles.a if "A" in found.group(2, 3) else roles.b, found[1], fits
    if found := _MAGNITUDE.fullmatch(name):
        return roles.magnitudes, found[1], found[1] in sites.modules
    if found := _LORA_BIAS.fullmatch(name):
        return roles.lora_biases, found[1], found[1] in sites.modules and found[1] != EMBEDDING
    if found := _TOKENS.fullmatch(name):
        return roles.tokens, found[1], found[1] in ENDS
    return (roles.added, ADDED_ROWS[name], True) if name in ADDED_ROWS else None


def _has_parameter(sites: Sites, path: str, kind: str) -> bool:
    if kind == "weight":
        return path in sites.modules or path in sites.norms
    return any(part.module == path for site in sites if site.bias for part in site.slices)


def _twice(first: str, second: str) -> AdapterError:
    return AdapterError(f"{first!r:.200} and {second!r:.200} name one tensor. Keep one.")


def _check_complete(roles: Roles, config: Config) -> None:
    if lone := sorted(roles.a.keys() ^ roles.b.keys()):
        has, lacks = "AB" if lone[0] in roles.a else "BA"
        raise AdapterError(
            f"{describe(lone[0])} has lora_{has} but no lora_{lacks}. Save the adapter again."
        )
    if not roles.a:
        raise AdapterError(f"the file holds no LoRA tensors. {SAVE_AGAIN}")
    for setting, on, role, what in (
        ("use_dora", config.use_dora, roles.magnitudes, "DoRA magnitude"),
        ("lora_bias", config.lora_bias, roles.lora_biases, "lora_B.bias"),
    ):
        if odd := sorted(role.keys() ^ (roles.a.keys() if on else set())):
            raise AdapterError(
                f"{describe(odd[0])} has {'a' if odd[0] in role else 'no'} {what}, and {setting} "
                f"is {str(bool(on)).lower()}. Use the config that was saved with these weights."
            )
    if both := sorted(path for path, _ in roles.own if path in roles.a):
        raise AdapterError(f"{describe(both[0])} has LoRA and is in modules_to_save too. {MERGE}")
