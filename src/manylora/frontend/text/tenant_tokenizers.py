"""Limits the tokenizer files that a tenant may upload, before anything loads them.

A tokenizer runs in the server's own process, without bounds. Its *pipeline* is a small program: a
normalizer or a decoder can multiply a text's length, or run a slow regex. So a tenant may bring its
own vocabulary and special tokens, but only with the base model's pipeline.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import AdapterError, NotAllowedError

MAX_TOKEN_CHARS = 1024
_PIPELINE = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_FILES_WITH_TOKENS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_ADVICE = "Leave that file out, or ask the admin to load the adapter."


def check_tenants_files(
    files: Mapping[str, Path | bytes], base_folder: Path, base: Tokenizer | None
) -> None:
    """Raise `NotAllowedError` unless a tenant may upload these files. It blocks.

    `base_folder` and `base` are the base model's folder and its loaded tokenizer, if it has one.
    """
    if "tokenizer.model" in files:  # SentencePiece's, which holds a normalizer too
        base_file = base_folder / "tokenizer.model"
        if not base_file.is_file() or base_file.read_bytes() != _read(files["tokenizer.model"]):
            raise NotAllowedError(f"a tenant's tokenizer.model must be the base model's. {_ADVICE}")
    for name in files.keys() & _FILES_WITH_TOKENS:
        fields = parse_json_object(name, _read(files[name]))
        if name == "tokenizer.json":
            _check_pipeline(fields, base_folder, base)
        # A template may be long, since it runs in a sandbox.
        with_tokens = {key: fields[key] for key in fields.keys() - {"chat_template", *_PIPELINE}}
        if any(len(text) > MAX_TOKEN_CHARS for text in _texts_in(with_tokens)):
            raise NotAllowedError(f"{name} has a token of over {MAX_TOKEN_CHARS} characters.")


def _check_pipeline(fields: dict[str, Any], base_folder: Path, base: Tokenizer | None) -> None:
    # A trainer saves the base's pipeline as it is in the file, or as transformers has loaded it.
    known = [json.loads(base.to_json())] if base else []
    base_file = base_folder / "tokenizer.json"
    if base_file.is_file():
        known.append(json.loads(base_file.read_bytes()))
    for stage in _PIPELINE:
        if fields.get(stage) not in [None, *(each.get(stage) for each in known)]:
            raise NotAllowedError(
                f"the {stage} in a tenant's tokenizer.json must be the base model's. {_ADVICE}"
            )


def _read(file: Path | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


def parse_json_object(name: str, data: bytes) -> dict[str, Any]:
    """Parse an adapter's text file. `name` is the file's, for the error."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"its {name} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise AdapterError(f"its {name} must hold a JSON object.")
    return fields


def _texts_in(value: Any) -> Iterator[str]:
    """Every string in a JSON value, with the keys of its objects."""
    left = [value]
    while left:
        value = left.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            left += value
        elif isinstance(value, dict):
            left += [*value, *value.values()]
