"""The rows of the embedding and the head that are an adapter's own, from all that can set them."""

import torch
from torch import Tensor

from manylora.adapters.canonical import Rows
from manylora.adapters.formats.config import MERGE
from manylora.adapters.formats.keys import ENDS, describe, same
from manylora.adapters.formats.replaced import BaseWeight, differing_rows
from manylora.adapters.formats.saved import Saved
from manylora.spec.errors import AdapterError
from manylora.spec.sites import EMBEDDING, HEAD


def own_rows(saved: Saved, base_weight: BaseWeight, at_most: bool) -> dict[str, Rows]:
    """With no base to compare with, only modules_to_save counts as trained, unless `at_most`."""
    roles, tied = saved.roles, is_tied(saved, base_weight)
    matrices: dict[str, Rows] = {}  # by key: tied ends compare theirs once
    found = {}
    for path in ENDS:
        layers = []
        if key := whole_matrix(saved, path, tied):
            if key not in matrices:
                trained = at_most or (path, "weight") in roles.own
                matrices[key] = _differing(saved, key, base_weight(path, "weight"), trained)
            layers.append(matrices[key])
        if key := roles.added.get(path) or (roles.added.get(EMBEDDING) if tied else None):
            ids = torch.arange(saved.model.vocab, saved.vocab)
            layers.append(Rows(ids, saved.tensor(key, len(ids), saved.model.hidden)))
        if retrained := _retrained(saved, path, tied):
            layers.append(retrained)
        rows = _overlay([layer for layer in layers if len(layer.ids)])
        _check_new_tokens(saved, path, rows)
        if rows:
            found[path] = rows
    if len(found) == len(ENDS):
        first, second = found.values()
        if same(first.ids, second.ids) and same(first.values, second.values):
            found[HEAD] = first
    return found


def is_tied(saved: Saved, base_weight: BaseWeight) -> bool:
    """transformers unties a model whose checkpoint holds a head of its own."""
    roles = saved.roles
    if not saved.model.tied or not (roles.base or roles.tokens or roles.added):
        return saved.model.tied  # or it makes no difference, and the checkpoint stays closed
    table, head = (base_weight(path, "weight") for path in ENDS)
    if table is None or head is None:
        return True
    return table.data_ptr() == head.data_ptr() or same(table, head)


def whole_matrix(saved: Saved, path: str, tied: bool) -> str | None:
    """The key of the matrix that this end has once PEFT has loaded the adapter."""
    if key := saved.roles.own.get((path, "weight")):
        return key
    ends = ENDS if tied else (path,)
    keys = [key for end in ends if (key := saved.roles.base.get((end, "weight")))]
    if len(keys) > 1 and not same(*map(saved.matrix, keys)):
        raise AdapterError(
            f"{keys[0]!r} and {keys[1]!r} differ, but they are one matrix in this model. If they "
            f"were trained apart, list both in modules_to_save. If not: {saved.config.base_advice}"
        )
    return keys[0] if keys else None


def _differing(saved: Saved, key: str, base: Tensor | None, trained: bool) -> Rows:
    matrix = saved.tensor(key, saved.vocab, saved.model.hidden)
    common = min(saved.vocab, saved.model.vocab)
    kept = torch.ones(saved.vocab, dtype=torch.bool)
    kept[:common] = trained if base is None else differing_rows(matrix[:common], base[:common])
    ids = kept.nonzero()[:, 0]
    return Rows(ids, matrix if len(ids) == len(matrix) else matrix[ids])


def _retrained(saved: Saved, path: str, tied: bool) -> Rows | None:
    """Despite their name, the deltas of trainable_token_indices replace their rows."""
    config, keys = saved.config, saved.roles.tokens
    indices, key = config.token_indices(path), keys.get(path)
    inputs = config.token_indices(EMBEDDING)
    # A tied head follows the embedding, unless it was given other tokens.
    if path == HEAD and tied and inputs and indices in ([], inputs):
        if config.saves_whole(HEAD):
            raise AdapterError(
                "the head is tied to the rows of trainable_token_indices, and in modules_to_save "
                f"too. {MERGE}"
            )
        if key and not same(saved.matrix(key), saved.matrix(keys[EMBEDDING])):
            raise AdapterError(
                f"{key!r} differs from the embedding's rows, but they are one matrix in this "
                f"model. {config.base_advice}"
            )
        indices, key = inputs, keys[EMBEDDING]
    if not indices and not key:
        return None
    if not key or not len(saved.matrix(key)) == len(indices) == len(set(indices)):
        raise AdapterError(
            f"trainable_token_indices names {len(set(indices))} different tokens of "
            f"{describe(path)}, but the file has {len(saved.matrix(key)) if key else 0} rows for "
            "it. Use the config that was saved with these weights."
        )
    ids, order = torch.tensor(indices).sort()
    return Rows(ids, saved.tensor(key, len(ids), saved.model.hidden)[order])


def _overlay(layers: list[Rows]) -> Rows | None:
    """Later layers win."""
    if len(layers) < 2:
        return layers[0] if layers else None
    ids = torch.cat([layer.ids for layer in layers]).unique()
    values = torch.empty(len(ids), layers[0].values.shape[1])
    for layer in layers:
        values[torch.searchsorted(ids, layer.ids)] = layer.values.float()
    return Rows(ids, values)


def _check_new_tokens(saved: Saved, path: str, rows: Rows | None) -> None:
    """Resizing fills new rows at random, so those that were not saved are lost."""
    known = saved.model.vocab
    if (int((rows.ids >= known).sum()) if rows else 0) < saved.vocab - known:
        raise AdapterError(
            f"the vocabulary was resized from {known} to {saved.vocab} tokens, but the adapter "
            f"lacks new rows of {describe(path)}. Put it in modules_to_save, or list every new "
            "token for it in trainable_token_indices, and save the adapter again."
        )
