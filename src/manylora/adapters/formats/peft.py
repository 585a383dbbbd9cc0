"""Turns a trainer's files into an `Adapter` that gives PEFT's answers, or refuses and says why.

The steps are: read the files, give each tensor its role (`SavedAdapter`), collect a *draft* whose
tensors are still the trainer's, and `seal` it, which copies, casts and hashes them. DoRA, PiSSA and
OLoRA then need one more step, with the base's weights. The *task head* of a classifier or an
embedding, which takes the LM head's place, is added last.

A *path* is a module's name. The *digest* is the hash by which the engine knows an adapter. A *gain*
is DoRA's factor on an output. `config.residual` is "pissa" or "olora" if training began by
subtracting a low-rank part from the base's weights.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.adapters.digest import seal
from manylora.adapters.formats.advice import CONVERT, MATCHING_CONFIG, RETRAIN, describe
from manylora.adapters.formats.config import Config, read_config
from manylora.adapters.formats.dora import gain
from manylora.adapters.formats.fixed import check_fixed_parameters
from manylora.adapters.formats.keys import ADDED_ROWS
from manylora.adapters.formats.plain_lora import not_plain_error
from manylora.adapters.formats.replaced import (
    BaseWeight,
    bias_shifts,
    changed_norms,
    check_projections,
)
from manylora.adapters.formats.residual import on_whole_base
from manylora.adapters.formats.saved import SavedAdapter
from manylora.adapters.formats.sentence_transformers import read_modules, read_object
from manylora.adapters.formats.task_heads import with_classifier_fields, with_head
from manylora.adapters.formats.tensors import read_tensors
from manylora.adapters.formats.text_files import read_text
from manylora.adapters.formats.vocabulary import changed_rows, is_tied, whole_matrix
from manylora.adapters.storage.adapter_files import MODEL_CONFIG, NEW_EMBEDDINGS
from manylora.adapters.storage.sources import locate
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import EMBEDDING, HEAD, in_text_model

__all__ = ["BaseWeight", "convert", "outline", "read_adapter", "read_files"]


def read_adapter(
    source: str, model: ModelSpec, dtype: str, base_weight: BaseWeight, base_name: str = ""
) -> Adapter:
    """Read and convert a source. Raises `AdapterError`, or its subclass `AdapterNotFoundError`."""
    config, tensors, text = read_files(source)
    return convert(config, tensors, model, dtype, base_weight, text, base_name)


def read_files(source: str) -> tuple[Config, dict[str, Tensor], dict[str, bytes]]:
    """Return a source's config, all its tensors, and its tokenizer's and templates' files."""
    paths = locate(source)
    folder = paths.config.parent
    config = read_config(paths.config)
    tensors = read_tensors(paths.weights)
    if (folder / NEW_EMBEDDINGS).exists():
        added = read_tensors(folder / NEW_EMBEDDINGS)
        if misplaced := sorted(key for key in added if key not in ADDED_ROWS or key in tensors):
            raise AdapterError(
                f"{folder / NEW_EMBEDDINGS} holds {misplaced[0]!r:.200}. It may hold only "
                f"{' and '.join(ADDED_ROWS)}, and no other file may."
            )
        tensors |= added
    if config.task_head is not None:
        config, dense = _with_head_files(config, folder)
        if twice := sorted(dense.keys() & tensors.keys()):
            raise AdapterError(f"{paths.weights} holds {twice[0]}, and the folder a Dense module.")
        tensors |= dense
    return config, tensors, read_text(folder)


def _with_head_files(config: Config, folder: Path) -> tuple[Config, dict[str, Tensor]]:
    """Add what the folder's other files say of the task head, and return their tensors."""
    head = config.task_head
    assert head is not None
    if head.kind != "embed":
        head = with_classifier_fields(head, read_object(folder / MODEL_CONFIG), MODEL_CONFIG)
    head, tensors = read_modules(folder, head)
    return msgspec.structs.replace(config, task_head=head), tensors


@torch.no_grad()
def convert(
    config: Config,
    tensors: Mapping[str, Tensor],
    model: ModelSpec,
    dtype: str,
    base_weight: BaseWeight,
    text: Mapping[str, bytes] | None = None,
    base_name: str = "",
) -> Adapter:
    """Make an adapter of tensors that are named as in a trainer's file or in its live model.

    `base_name` is the served model's folder or hub id, which only refusals use. `text` has the
    adapter's tokenizer and template files by name, as `read_files` returns them.
    """
    saved = SavedAdapter(config, tensors, model, base_name)
    return with_head(_convert_lora(saved, dtype, base_weight, text), *saved.task_head())


def _convert_lora(
    saved: SavedAdapter, dtype: str, base_weight: BaseWeight, text: Mapping[str, bytes] | None
) -> Adapter:
    """All of the adapter but its task head."""
    config = saved.config
    draft = _draft(saved, base_weight, assume_trained=False)
    _check_activated_lora(saved, draft)
    adapter = seal(replace(draft, text=dict(text or {})), getattr(torch, dtype))
    residual_paths = _residual_paths(saved, base_weight)
    if not residual_paths and not adapter.gains:
        return adapter
    derived = _derive_from_base(adapter, config, residual_paths, base_weight)
    # The last bits of what was derived depend on the processor and its threads. A digest has to be
    # the same after a restart, so it covers what those values were computed from.
    recipe = f"{adapter.digest} {config.residual} {residual_paths}"
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    return replace(seal(derived, getattr(torch, dtype)), digest=digest)


@torch.no_grad()
def outline(saved: SavedAdapter, dtype: str, assume_trained: bool = False) -> Adapter:
    """Give the shapes that `convert` would, and those refusals that need no weights of the base.

    It is for `manylora check`, which has only the base's config. The result must not be served.
    A saved matrix that PEFT does not train counts as the base's, unless `assume_trained` is set.
    The report uses that to say what the adapter costs if its saved embedding or head was trained.
    """

    def no_weight(path: str, parameter: str) -> None:
        return None

    draft = _draft(saved, no_weight, assume_trained)
    if not assume_trained:  # a mere assumption must not refuse an adapter that may well load
        _check_activated_lora(saved, draft)
    for path in _residual_paths(saved, no_weight):  # these get twice their rank
        lora = draft.modules[path]
        draft.modules[path] = Lora(lora.a.repeat(2, 1), lora.b.repeat(2, 1), lora.scale)
    return with_head(seal(draft, getattr(torch, dtype)), *saved.task_head())


def _draft(saved: SavedAdapter, base_weight: BaseWeight, assume_trained: bool) -> Adapter:
    """Collect the adapter's parts. Its `gains` are still DoRA's magnitudes."""
    modules = saved.loras()
    check_projections(saved, base_weight)
    check_fixed_parameters(saved, base_weight)
    magnitudes = {
        path: saved.tensor(key, saved.shape(path)[0])
        for path, key in saved.roles.magnitudes.items()
    }
    draft = Adapter(
        "",
        modules,
        gains=magnitudes,
        shifts=bias_shifts(saved, modules, base_weight),
        norms=changed_norms(saved, base_weight),
        rows=changed_rows(saved, base_weight, assume_trained),
        vocab=None if saved.vocab == saved.model.vocab else saved.vocab,
        invocation=tuple(saved.config.alora_invocation_tokens or ()),
    )
    # A traced model is run by transformers' own code. It takes plain LoRA only.
    if saved.model.traced and not assume_trained and (draft.has_extras or draft.vocab):
        raise not_plain_error("the adapter replaces or resizes the embedding or the head")
    return draft


def _derive_from_base(
    adapter: Adapter, config: Config, residual_paths: list[str], base_weight: BaseWeight
) -> Adapter:
    """Add PiSSA's or OLoRA's missing factors, and turn DoRA's magnitudes into gains.

    The factors come from the "original" matrix, before any quantization at load. The gains come
    from the "weight", which is the matrix as it is served.
    """

    def real_weight(path: str, parameter: str) -> Tensor:
        weight = base_weight(path, parameter)
        if weight is None:
            variant = "DoRA" if adapter.gains else f"init_lora_weights={config.residual!r}"
            raise AdapterError(
                f"{variant} needs the base's real weights; drop --load-format dummy."
            )
        return weight

    modules = dict(adapter.modules)
    for path in residual_paths:
        modules[path] = on_whole_base(modules[path], real_weight(path, "original"), config.residual)
    gains = {}
    for path, magnitude in adapter.gains.items():
        weight = real_weight(path, "weight")
        gains[path] = gain(path, magnitude, modules[path], weight, adapter.rows.get(path))
    return replace(adapter, modules=modules, gains=gains)


def _residual_paths(saved: SavedAdapter, base_weight: BaseWeight) -> list[str]:
    """The modules whose base matrix PiSSA or OLoRA changed, and which were saved without it."""
    method = saved.config.residual
    if not method:
        return []
    quantization = saved.model.quantization
    # A `converted` model is quantized as it is read, so its files still hold the original weights.
    if quantization and not quantization.converted:
        raise AdapterError(
            f"init_lora_weights={method!r} was computed from the unquantized weights, which this "
            f"{quantization.method} checkpoint does not hold. {CONVERT}"
        )
    # PEFT applies neither method to an embedding.
    paths = saved.roles.a.keys() - saved.roles.whole("weight").keys() - {EMBEDDING}
    if HEAD in paths:
        tied = is_tied(saved, base_weight)
        if whole_matrix(saved, HEAD, tied):
            paths.remove(HEAD)
        elif tied or saved.vocab != saved.model.vocab:
            raise AdapterError(
                f"init_lora_weights={method!r} changed a tied or resized head, which was not "
                f"saved. {CONVERT}"
            )
    return sorted(paths)


def _check_activated_lora(saved: SavedAdapter, draft: Adapter) -> None:
    """Up to its invocation tokens, activated LoRA has to compute just what the base model does."""
    if not draft.invocation:
        return
    if draft.has_extras or EMBEDDING in draft.modules or saved.config.residual:
        raise AdapterError(
            "the config sets alora_invocation_tokens, but the adapter holds more than plain LoRA "
            f"on linear layers, and so changes the tokens before its invocation too. {RETRAIN}"
        )
    if in_tower := [path for path in draft.modules if not in_text_model(path)]:
        raise AdapterError(
            f"the config sets alora_invocation_tokens, but {describe(in_tower[0])} has LoRA, and a "
            f"picture is read before any invocation. {RETRAIN}"
        )
    largest = max(draft.invocation)
    if largest >= saved.vocab:
        raise AdapterError(
            f"alora_invocation_tokens has {largest}, but this model has {saved.vocab} tokens. "
            f"{saved.advice.or_wrong_base(MATCHING_CONFIG)}"
        )
