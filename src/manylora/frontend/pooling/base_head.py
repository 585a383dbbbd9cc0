"""Reads how the base model embeds, and which token a classifier on it takes for padding."""

from pathlib import Path

from manylora.adapters.formats.sentence_transformers import read_modules, read_object
from manylora.frontend.pooling.tasks import BaseHead
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec
from manylora.spec.model.traced import CHANGED_STATES
from manylora.spec.pooling import NO_PAD_TOKEN, TaskHead


def read_base_head(folder: Path, model: ModelSpec) -> BaseHead:
    """Read the pooling from the model's sentence-transformers files, and the pad token.

    A model that cannot embed can still generate, so this does not raise. The result then holds the
    reason in place of a head, and a request for an embedding is refused with it.
    """
    if model.traced and not model.traced.head_takes_final_states:
        return BaseHead(None, CHANGED_STATES)
    pad_token = NO_PAD_TOKEN
    try:
        config = read_object(folder / "config.json")
        given = (config.get("text_config") or config).get("pad_token_id")
        if type(given) is int:
            pad_token = given
        head, _ = read_modules(folder, TaskHead(), allows_dense=False)
    except AdapterError as error:
        return BaseHead(None, str(error), pad_token)
    return BaseHead(head, pad_token=pad_token)
