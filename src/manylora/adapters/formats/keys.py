"""What each tensor in PEFT's file is for. One that has no use here is refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from manylora.adapters.formats.config import CONVERT, MERGE, RETRAIN, Config
from manylora.adapters.formats.tensors import SAVE_AGAIN
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec
from manylora.spec.names import (
    CHOICE_BIAS,
    ROUTED,
    ROUTER,
    STACKS,
    TOWER,
    UNSERVED_TOWER,
    canonical,
)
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
    r"(.+?)((?:\.(?:base_layer|token_adapter|original_module|modules_to_save))*)"
    rf"\.(weight|bias|{CHOICE_BIAS})"
)
_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,8})(\.\w+)")
_STACK = re.compile(r"(.+\.experts)(\.base_layer|\.gate_up_proj|\.down_proj|)")
_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed$|monteclora_sampler\.)")


@dataclass
class Roles:
    """Keys of the file, by the canonical path of their module, or of their stack of experts."""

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
    spelled: dict[str, str] = field(default_factory=dict)  # what the config's patterns match
    unused: list[str] = field(default_factory=list)  # keys in a tower that is not served

    def whole(self, kind: str) -> dict[str, str]:
        """The weights or the biases that take effect."""
        return {path: key for (path, its), key in (self.base | self.own).items() if its == kind}


def assign_roles(
    tensors: Mapping[str, Tensor], sites: Sites, model: ModelSpec, config: Config
) -> Roles:
    roles = Roles()
    copied_together = (
        model.tied and config.ensure_weight_tying and any(map(config.saves_whole, ENDS))
    )
    for key in sorted(tensors):
        spelled = _ADAPTER_NAME.sub("", _PREFIXES.sub("", _WRAPPERS.sub("", key)))
        name = canonical(spelled)
        if _TRAINING_ONLY.search(name):  # VeLoRA's and MonteCLoRA's, which PEFT too leaves unused
            continue
        if model.family == "gemma3" and name.startswith(UNSERVED_TOWER):
            roles.unused.append(key)
        elif found := _adapter_role(name, roles):
            role, path, fits = found
            spelled = spelled.rpartition(".lora_")[0]
            if _STACK.fullmatch(path):
                path, spelled = _stack(key, path, spelled, config)
            if not (fits and shape_of(path, sites, model)):
                raise _misfit(key, name, "fits no module of this model.", model, config)
            if role is roles.a:  # through target_parameters, PEFT knows a module by its weight
                roles.spelled[path] = spelled + ".weight" * config.targets(f"{spelled}.weight")
            if (first := role.setdefault(path, key)) != key:
                raise _twice(first, key)
        elif (whole := _WHOLE.fullmatch(name)) and _has_parameter(sites, model, whole[1], whole[3]):
            path, wrapper, kind = whole.groups()
            copied = config.saves_whole(path) or (copied_together and path in ENDS)
            own = "modules_to_save" in wrapper or (copied and not wrapper)
            # With save_embedding_layers, PEFT writes a copied module under two names.
            first = (roles.own if own else roles.base).setdefault((path, kind), key)
            if first != key and not same(tensors[first], tensors[key]):
                raise _twice(first, key)
        else:
            fault = (
                "is neither a LoRA tensor nor a parameter of this model. "
                "If inference does not need it, remove it. Else:"
            )
            raise _misfit(key, name, fault, model, config)
    _check_plain(roles, config)
    _check_complete(roles, config)
    return roles


def shape_of(path: str, sites: Sites, model: ModelSpec) -> tuple[int, int] | None:
    """The outputs and inputs of a module, of one routed expert's, or of each in a stack."""
    if ROUTED not in path or not model.experts:
        return sites.modules.get(path)
    if found := _EXPERT.fullmatch(path):
        return (
            sites.modules.get(found[1] + found[3]) if int(found[2]) < model.experts.count else None
        )
    if path.endswith(".gate_up_proj"):
        half = sites.modules.get(path.replace("gate_up", "gate"))
        return half and (2 * half[0], half[1])
    return sites.modules.get(path) if is_stack(path) else None


def is_stack(path: str) -> bool:
    return path.endswith((f"{ROUTED}gate_up_proj", f"{ROUTED}down_proj"))


def describe(path: str, tensor: str = "") -> str:
    """Name a module, or a tensor of it, as in "q_proj.lora_A in layer 0"."""
    module = "router" if path.endswith(ROUTER) else path.rpartition(".")[2]
    name = ".".join(filter(None, (module, tensor)))
    if owner := re.search(r"\.(shared_)?experts\.(\d*)", path):
        name += (
            f" of expert {owner[2]}" if owner[2] else f" of the {'shared ' * bool(owner[1])}experts"
        )
    if layer := re.search(r"\.(?:layers|blocks)\.(\d+)\.", path):
        name += f" in layer {layer[1]}"
    return name + " of the vision tower" * path.startswith(TOWER)


def same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other.to(one.device))


def _adapter_role(name: str, roles: Roles) -> tuple[dict[str, str], str, bool] | None:
    """For a tensor that only adapters have: its role, its module, and whether the two agree."""
    if found := _FACTOR.fullmatch(name):
        fits = (found[1] == EMBEDDING) == bool(found[3])
        return roles.a if "A" in found.group(2, 3) else roles.b, found[1], fits
    if found := _MAGNITUDE.fullmatch(name):
        return roles.magnitudes, found[1], True
    if found := _LORA_BIAS.fullmatch(name):
        return roles.lora_biases, found[1], found[1] != EMBEDDING
    if found := _TOKENS.fullmatch(name):
        return roles.tokens, found[1], found[1] in ENDS
    return (roles.added, ADDED_ROWS[name], True) if name in ADDED_ROWS else None


def _stack(key: str, path: str, spelled: str, config: Config) -> tuple[str, str]:
    """Its key does not name the parameter. Of two, the first is wrapped by the second."""
    if is_stack(path):
        return path, spelled
    owner, inner = spelled.removesuffix(".base_layer"), path.endswith(".base_layer")
    targets = [name for name in STACKS if config.targets(f"{owner}.{name}")]
    if len(targets) <= inner:
        raise AdapterError(
            f"{key!r:.200} is for a stack of experts that target_parameters does not name. Use "
            "the config that was saved with these weights."
        )
    name = targets[-1 - inner]
    return f"{path.removesuffix('.base_layer')}.{name}", f"{owner}.{name}"


def _misfit(key: str, name: str, fault: str, model: ModelSpec, config: Config) -> AdapterError:
    remedy = config.base_advice
    if model.vision and name.startswith(TOWER):
        fault = (
            "is not of a linear module of this model's vision tower, and its convolutions, norms "
            "and position tables cannot be changed."
        )
        remedy = f"If it was trained on this model: {MERGE} If not: {remedy}"
    elif model.experts and ROUTED in name and ".lora_" not in name:
        fault, remedy = "would replace a part of the routed experts, which take LoRA only.", MERGE
    return AdapterError(f"{key!r:.200} {fault} {remedy}")


def _has_parameter(sites: Sites, model: ModelSpec, path: str, kind: str) -> bool:
    if kind == "weight":
        return (path in sites.modules and ROUTED not in path) or path in sites.norms
    if kind == CHOICE_BIAS:
        biased = model.experts is not None and model.experts.biased
        return biased and path.endswith(ROUTER) and path in sites.modules
    return any(part.module == path for site in sites if site.bias for part in site.slices)


def _twice(first: str, second: str) -> AdapterError:
    return AdapterError(f"{first!r:.200} and {second!r:.200} name one tensor. Keep one.")


def _check_plain(roles: Roles, config: Config) -> None:
    """Some modules' products are not computed as a linear layer's, and take plain LoRA only."""
    special = (path for path in roles.a if ROUTED in path or path.endswith((ROUTER, ".kv_b_proj")))
    if not (path := next(special, None)):
        return
    for on, form, remedy in (
        (config.use_dora, "DoRA", MERGE),
        (config.lora_bias, "lora_bias", "Train it again without that."),
        (config.residual, f"init_lora_weights={config.residual!r}", CONVERT),
        (config.alora_invocation_tokens, "activated LoRA", RETRAIN),
    ):
        if on:
            raise AdapterError(
                f"{describe(path)} has {form}, but routed experts, routers and kv_b_proj take "
                f"plain LoRA only. {remedy}"
            )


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
