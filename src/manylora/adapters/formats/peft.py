"""From PEFT's files to an `Adapter` that gives PEFT's answers, or to a refusal that says why."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.adapters.digest import seal
from manylora.adapters.formats.config import CONVERT, RETRAIN, Config, read_config
from manylora.adapters.formats.dora import gain
from manylora.adapters.formats.keys import ADDED_ROWS, describe
from manylora.adapters.formats.replaced import BaseWeight, bias_shifts, check_projections, own_norms
from manylora.adapters.formats.residual import on_whole_base
from manylora.adapters.formats.saved import Saved
from manylora.adapters.formats.tensors import read_tensors
from manylora.adapters.formats.text_files import read_text
from manylora.adapters.formats.vocabulary import is_tied, own_rows, whole_matrix
from manylora.adapters.storage.adapter_files import NEW_EMBEDDINGS
from manylora.adapters.storage.sources import locate
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec
from manylora.spec.names import TOWER
from manylora.spec.sites import EMBEDDING, HEAD

__all__ = ["BaseWeight", "convert", "outline", "read_adapter", "read_files"]


def read_adapter(source: str, model: ModelSpec, dtype: str, base_weight: BaseWeight) -> Adapter:
    """Read a folder or a hub id. Raises `AdapterError`, or its kind `AdapterNotFoundError`."""
    config, tensors, text = read_files(source)
    return convert(config, tensors, model, dtype, base_weight, text)


def read_files(source: str) -> tuple[Config, dict[str, Tensor], dict[str, bytes]]:
    files = locate(source)
    config, tensors = read_config(files.config), read_tensors(files.weights)
    if (path := files.config.with_name(NEW_EMBEDDINGS)).exists():
        added = read_tensors(path)
        if odd := sorted(key for key in added if key not in ADDED_ROWS or key in tensors):
            raise AdapterError(
                f"{path} holds {odd[0]!r:.200}. It may hold only {' and '.join(ADDED_ROWS)}, "
                "and no other file may."
            )
        tensors |= added
    return config, tensors, read_text(files.config.parent)


@torch.no_grad()
def convert(
    config: Config,
    tensors: Mapping[str, Tensor],
    model: ModelSpec,
    dtype: str,
    base_weight: BaseWeight,
    text: Mapping[str, bytes] | None = None,
) -> Adapter:
    """Account for every tensor, named as PEFT saves it or as its model holds it."""
    saved = Saved(config, tensors, model)
    draft = _draft(saved, base_weight, at_most=False)
    _check_activated(saved, draft)
    adapter = seal(replace(draft, text=dict(text or {})), getattr(torch, dtype))
    residual = _on_residual(saved, base_weight)
    if not residual and not adapter.gains:
        return adapter

    def weight(path: str, kind: str = "weight") -> Tensor:
        if (found := base_weight(path, kind)) is None:
            form = "DoRA" if adapter.gains else f"init_lora_weights={config.residual!r}"
            raise AdapterError(f"{form} needs the base's real weights; drop --load-format dummy.")
        return found

    modules = adapter.modules | {
        path: on_whole_base(adapter.modules[path], weight(path, "original"), config.residual)
        for path in residual
    }
    gains = {
        path: gain(path, magnitude, modules[path], weight(path), adapter.rows.get(path))
        for path, magnitude in adapter.gains.items()
    }
    # The last bits of these results depend on the processor and its threads. A digest has to be
    # the same after a restart, so it covers what they were computed from.
    recipe = f"{adapter.digest} {config.residual} {residual}"
    derived = seal(replace(adapter, modules=modules, gains=gains), getattr(torch, dtype))
    return replace(derived, digest=hashlib.sha256(recipe.encode()).hexdigest())


@torch.no_grad()
def outline(saved: Saved, dtype: str, at_most: bool = False) -> Adapter:
    """The shapes that `convert` gives, and its refusals, as far as the base's config can tell.

    A saved matrix that PEFT does not train counts as the base's, unless `at_most`.
    """

    def unknown(path: str, kind: str) -> None:
        return None

    draft = _draft(saved, unknown, at_most)
    if not at_most:
        _check_activated(saved, draft)
    for path in _on_residual(saved, unknown):
        lora = draft.modules[path]
        draft.modules[path] = Lora(lora.a.repeat(2, 1), lora.b.repeat(2, 1), lora.scale)
    return seal(draft, getattr(torch, dtype))


def _draft(saved: Saved, base_weight: BaseWeight, at_most: bool) -> Adapter:
    """Its gains are still DoRA's magnitudes."""
    modules, magnitudes = saved.loras(), saved.roles.magnitudes
    check_projections(saved, base_weight)
    return Adapter(
        "",
        modules,
        gains={path: saved.tensor(key, saved.shape(path)[0]) for path, key in magnitudes.items()},
        shifts=bias_shifts(saved, modules, base_weight),
        norms=own_norms(saved, base_weight),
        rows=own_rows(saved, base_weight, at_most),
        vocab=None if saved.vocab == saved.model.vocab else saved.vocab,
        invocation=tuple(saved.config.alora_invocation_tokens or ()),
    )


def _on_residual(saved: Saved, base_weight: BaseWeight) -> list[str]:
    """The modules whose matrix PiSSA or OLoRA changed, and which were saved without it."""
    if not saved.config.residual:
        return []
    if (form := saved.model.quantization) and not form.converted:
        raise AdapterError(
            f"init_lora_weights={saved.config.residual!r} was computed from the unquantized "
            f"weights, which this {form.method} checkpoint does not hold. {CONVERT}"
        )
    paths = saved.roles.a.keys() - saved.roles.whole("weight").keys() - {EMBEDDING}
    if HEAD in paths:
        tied = is_tied(saved, base_weight)
        if whole_matrix(saved, HEAD, tied):
            paths.remove(HEAD)
        elif tied or saved.vocab != saved.model.vocab:
            raise AdapterError(
                f"init_lora_weights={saved.config.residual!r} changed a tied or resized head, "
                f"which was not saved. {CONVERT}"
            )
    return sorted(paths)


def _check_activated(saved: Saved, draft: Adapter) -> None:
    """Up to its invocation, activated LoRA has to be the base model."""
    if not draft.invocation:
        return
    if draft.special or EMBEDDING in draft.modules or saved.config.residual:
        raise AdapterError(
            "the config sets alora_invocation_tokens, but the adapter holds more than plain LoRA "
            f"on linear layers, and so changes the tokens before its invocation too. {RETRAIN}"
        )
    if seeing := [path for path in draft.modules if path.startswith(TOWER)]:
        raise AdapterError(
            f"the config sets alora_invocation_tokens, but {describe(seeing[0])} has LoRA, and a "
            f"picture is read before any invocation. {RETRAIN}"
        )
    if (last := max(draft.invocation)) >= saved.vocab:
        raise AdapterError(
            f"alora_invocation_tokens has {last}, but this model has {saved.vocab} tokens. "
            f"{saved.config.base_advice}"
        )
