"""Finds the rows of the embedding and the head that an adapter replaces or adds.

Those two modules are the model's *ends*. Three things can set their rows, each over the one before:
a matrix that was saved whole, the rows of `new_embeddings.safetensors`, and the rows of
`trainable_token_indices`.

`saved.roles` has the file's keys for these. A whole matrix is `copied` if PEFT loads it into a copy
of the module (`modules_to_save`), and `overwritten` if PEFT loads it into the model's own matrix,
which changes a tied end too. The other two kinds of rows are under `added` and `tokens`.
`saved.vocab` is the size of the adapter's vocabulary, and `saved.model.vocab` that of the base's.
"""

import torch
from torch import Tensor

from manylora.adapters.canonical import Rows
from manylora.adapters.formats.advice import MATCHING_CONFIG, MERGE, describe
from manylora.adapters.formats.keys import ENDS
from manylora.adapters.formats.replaced import BaseWeight, differing_rows
from manylora.adapters.formats.saved import SavedAdapter
from manylora.adapters.formats.tensors import same
from manylora.spec.errors import AdapterError
from manylora.spec.model.names import EMBEDDING, HEAD

_UNTIE = (
    "If they were trained apart, merge the adapter with PEFT's merge_and_unload() into a base that "
    "is loaded with tie_word_embeddings=False, and serve that model."
)


def changed_rows(
    saved: SavedAdapter, base_weight: BaseWeight, assume_trained: bool
) -> dict[str, Rows]:
    """The rows that differ from the base's, for each end that has any.

    Without base weights to compare with, a saved matrix counts as changed only if it is in
    `modules_to_save`, or if `assume_trained` is set. The report on an adapter sets it to find the
    most that the adapter could cost.
    """
    roles = saved.roles
    tied = is_tied(saved, base_weight)
    compared: dict[str, Rows] = {}  # by key, so that tied ends compare their matrix once
    found = {}
    for path in ENDS:
        candidates = []
        if key := whole_matrix(saved, path, tied):
            if key not in compared:
                trained = assume_trained or (path, "weight") in roles.copied
                compared[key] = _matrix_rows(saved, key, base_weight(path, "weight"), trained)
            candidates.append(compared[key])
        if added := _added_rows(saved, path, tied):
            candidates.append(added)
        if retrained := _retrained_rows(saved, path, tied):
            candidates.append(retrained)
        rows = _overlay([each for each in candidates if len(each.ids)])
        if path != HEAD or saved.config.task_head is None:  # a classifier never runs the LM head
            _check_new_tokens(saved, path, rows)
        if rows:
            found[path] = rows
    if len(found) == len(ENDS):
        embedding, head = found[EMBEDDING], found[HEAD]
        if same(embedding.ids, head.ids) and same(embedding.values, head.values):
            found[HEAD] = embedding  # one object is stored once
    return found


def is_tied(saved: SavedAdapter, base_weight: BaseWeight) -> bool:
    """Whether the ends are one matrix. transformers unties a checkpoint with a different head."""
    roles = saved.roles
    if not saved.model.tied:
        return False
    # PiSSA and OLoRA change the base's head, and with it an embedding that is tied to it.
    changes_base_head = saved.config.residual and HEAD in roles.a
    if not (roles.overwritten or roles.tokens or roles.added or changes_base_head):
        return True  # the answer makes no difference, so the checkpoint can stay closed
    embedding = base_weight(EMBEDDING, "weight")
    head = base_weight(HEAD, "weight")
    if embedding is None or head is None:
        return True
    return embedding.data_ptr() == head.data_ptr() or same(embedding, head)


def whole_matrix(saved: SavedAdapter, path: str, tied: bool) -> str | None:
    """The key of the saved matrix that this end has once PEFT has loaded the adapter, if any."""
    roles = saved.roles
    if key := roles.copied.get((path, "weight")):
        return key
    ends = ENDS if tied else (path,)
    keys = [
        roles.overwritten[end, "weight"] for end in ends if (end, "weight") in roles.overwritten
    ]
    if len(keys) == 2 and not same(saved.matrix(keys[0]), saved.matrix(keys[1])):
        advice = _UNTIE
        if all(key.removesuffix(".weight").endswith(("embed_tokens", HEAD)) for key in keys):
            # Both were saved outside PEFT's wrappers, and only there does `modules_to_save` help.
            advice = "If they were trained apart, list both in modules_to_save."
        raise AdapterError(
            f"{keys[0]!r} and {keys[1]!r} differ, but they are one matrix in this model. "
            f"{saved.advice.or_wrong_base(advice)}"
        )
    return keys[0] if keys else None


def _matrix_rows(saved: SavedAdapter, key: str, base: Tensor | None, trained: bool) -> Rows:
    """The rows of a saved matrix that differ from the base's, and those past the base's end.

    Without a `base` to compare with, `trained` says whether all of the base's rows differ or none.
    """
    matrix = saved.tensor(key, saved.vocab, saved.model.hidden)
    common = min(saved.vocab, saved.model.vocab)
    is_kept = torch.ones(saved.vocab, dtype=torch.bool)
    is_kept[:common] = trained if base is None else differing_rows(matrix[:common], base[:common])
    ids = is_kept.nonzero()[:, 0]
    return Rows(ids, matrix if len(ids) == len(matrix) else matrix[ids])


def _added_rows(saved: SavedAdapter, path: str, tied: bool) -> Rows | None:
    """The rows of new_embeddings.safetensors. A tied head without any takes the embedding's."""
    key = saved.roles.added.get(path)
    if key is None and tied:
        key = saved.roles.added.get(EMBEDDING)
    if key is None:
        return None
    ids = torch.arange(saved.model.vocab, saved.vocab)
    return Rows(ids, saved.tensor(key, len(ids), saved.model.hidden))


def _retrained_rows(saved: SavedAdapter, path: str, tied: bool) -> Rows | None:
    """The rows of trainable_token_indices. PEFT calls them deltas, but they replace the base's."""
    config, keys = saved.config, saved.roles.tokens
    indices = config.token_indices(path, saved.model.names)
    key = keys.get(path)
    embedding_indices = config.token_indices(EMBEDDING, saved.model.names)
    # A tied head follows the embedding, unless it was given other tokens.
    if path == HEAD and tied and embedding_indices and indices in ([], embedding_indices):
        if config.saves_whole(HEAD, saved.model.names):
            raise AdapterError(
                "the head is tied to the rows of trainable_token_indices, and in modules_to_save "
                f"too. {MERGE}"
            )
        if key and not same(saved.matrix(key), saved.matrix(keys[EMBEDDING])):
            raise AdapterError(
                f"{key!r} differs from the embedding's rows, but they are one matrix in this "
                f"model. {saved.advice.or_wrong_base(_UNTIE)}"
            )
        indices = embedding_indices
        key = keys[EMBEDDING]
    if not indices and not key:
        return None
    saved_rows = len(saved.matrix(key)) if key else 0
    if not key or not saved_rows == len(indices) == len(set(indices)):
        raise AdapterError(
            f"trainable_token_indices names {len(set(indices))} different tokens of "
            f"{describe(path)}, but the file has {saved_rows} rows for it. {MATCHING_CONFIG}"
        )
    ids, order = torch.tensor(indices).sort()
    return Rows(ids, saved.tensor(key, len(ids), saved.model.hidden)[order])


def _overlay(candidates: list[Rows]) -> Rows | None:
    """Join sets of rows. Where several have a row for one token, the last wins."""
    if not candidates:
        return None
    if len(candidates) == 1:
        return candidates[0]
    ids = torch.cat([rows.ids for rows in candidates]).unique()
    values = torch.empty(len(ids), candidates[0].values.shape[1])
    for rows in candidates:
        values[torch.searchsorted(ids, rows.ids)] = rows.values.float()
    return Rows(ids, values)


def _check_new_tokens(saved: SavedAdapter, path: str, rows: Rows | None) -> None:
    """Resizing fills new rows at random, so those that were not saved are lost."""
    base_vocab = saved.model.vocab
    new_rows = int((rows.ids >= base_vocab).sum()) if rows else 0
    if new_rows < saved.vocab - base_vocab:
        advice = saved.advice.or_wrong_base(
            "Put it in modules_to_save, or list every new token for it in "
            "trainable_token_indices, and train the adapter again."
        )
        raise AdapterError(
            f"the vocabulary was resized from {base_vocab} to {saved.vocab} tokens, but the "
            f"adapter lacks new rows of {describe(path)}. {advice}"
        )
