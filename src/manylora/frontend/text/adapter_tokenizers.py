"""How a request's text becomes tokens and ends: as the base model says, or as its adapter does."""

import asyncio
import hashlib
import json
import tempfile
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from manylora.adapters.registry.registry import Entry
from manylora.frontend.lru_cache import LRUCache
from manylora.frontend.sandbox import Sandbox
from manylora.frontend.text.tokenizer import VOCABULARY_FILES, Tokenizer, load_tokenizer
from manylora.spec.errors import AdapterError, ModelError
from manylora.spec.options import Quotas

Files = Mapping[str, bytes]
MAX_TOKENIZERS = 16  # loaded at once, beside the base's and those of running requests
_CONFIG = "tokenizer_config.json"
_VOCABULARY = (*VOCABULARY_FILES, "merges.txt")
_SETTINGS = (_CONFIG, "special_tokens_map.json", "added_tokens.json")
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


@dataclass(frozen=True)
class TokenizerInfo:
    tokenizer: Tokenizer | None
    vocab: int  # token ids are below it
    end_tokens: frozenset[int] = frozenset()

    @classmethod
    def of(cls, tokenizer: Tokenizer | None, vocab: int, ends: Collection[int]) -> "TokenizerInfo":
        # An id outside the vocabulary is never sampled, so leaving it out changes nothing.
        every = {*ends, tokenizer.eos if tokenizer else None}
        return cls(
            tokenizer, vocab, frozenset(t for t in every if t is not None and 0 <= t < vocab)
        )


@dataclass(frozen=True)
class _Recipe:
    """What an adapter's files say, but for the tokenizer itself, which is large."""

    tokenizer: str | None  # the digest of its files
    templates: dict[str, str]
    end_tokens: Collection[int]


class AdapterTokenizers:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer | None,
        vocab: int,
        end_tokens: Collection[int],
        quotas: Quotas = Quotas(),
    ) -> None:
        """The first four describe the base model."""
        self.base = TokenizerInfo.of(tokenizer, vocab, end_tokens)
        self._folder, self._end_tokens = folder, end_tokens
        self._recipes: WeakKeyDictionary[Entry, _Recipe] = WeakKeyDictionary()
        self._tokenizers: LRUCache[Tokenizer] = LRUCache(MAX_TOKENIZERS)
        self._sandbox = Sandbox("manylora.frontend.text.templates", quotas.max_template_seconds)
        # Not the threads that encode prompts: loading takes up to seconds.
        self._threads = ThreadPoolExecutor(2, "manylora-tokenizers")

    def check(self, files: Files) -> None:
        """Raise `AdapterError` unless these files of an adapter can be served. It blocks."""
        if not files:
            return
        recipe, tokenizer = self._read(files)
        tokenizer = self._with_template(tokenizer, recipe)
        if tokenizer and tokenizer.sandbox and (problem := tokenizer.flaw(self._sandbox)):
            raise AdapterError(f"its chat template is broken: {problem}")

    async def find(self, entry: Entry) -> TokenizerInfo:
        """Equal to `base` if the adapter's files change nothing."""
        tokenizer, ends = self.base.tokenizer, self._end_tokens
        if entry.text:
            recipe = self._recipes.get(entry)
            if recipe and recipe.tokenizer:
                tokenizer = self._tokenizers.find(recipe.tokenizer)
            if recipe is None or (recipe.tokenizer and tokenizer is None):
                loop = asyncio.get_running_loop()
                try:
                    read = await loop.run_in_executor(self._threads, self._read, entry.text)
                except AdapterError as error:
                    raise AdapterError(f'adapter "{entry.name}": {error}') from error
                recipe, tokenizer = read
                self._recipes[entry] = recipe
            tokenizer, ends = self._with_template(tokenizer, recipe), recipe.end_tokens
        return TokenizerInfo.of(tokenizer, entry.vocab or self.base.vocab, ends)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._sandbox.close()

    def _with_template(self, tokenizer: Tokenizer | None, recipe: _Recipe) -> Tokenizer | None:
        if tokenizer is None:
            return None
        base = self.base.tokenizer
        templates = (base.templates if base else {}) | recipe.templates
        if recipe.templates.get("default") not in (None, base and base.templates.get("default")):
            templates = recipe.templates  # the base's for tools does not go with another default
        own = tokenizer.with_templates(templates, self._sandbox)
        return base if base and own.acts_like(base) else own

    def _read(self, files: Files) -> tuple[_Recipe, Tokenizer | None]:
        own = {name: files[name] for name in (*_VOCABULARY, *_SETTINGS) if name in files}
        hashes = [(name, hashlib.sha256(content).hexdigest()) for name, content in own.items()]
        key = hashlib.sha256(repr(hashes).encode()).hexdigest() if own else None
        ends = _end_tokens(files)
        recipe = _Recipe(key, _templates(files), self._end_tokens if ends is None else ends)
        if key is None:
            return recipe, self.base.tokenizer
        return recipe, self._tokenizers.get(key, lambda: self._load(own))

    def _load(self, own: Files) -> Tokenizer:
        base = self.base.tokenizer
        if base and all(self._base_file(name) == content for name, content in own.items()):
            return base
        with tempfile.TemporaryDirectory(prefix="manylora-tokenizer-") as folder:
            for name, content in self._completed(own).items():
                Path(folder, name).write_bytes(content)
            try:
                loaded = load_tokenizer(Path(folder))
            except ModelError as error:
                cause = f"{error.__cause__ or error}".replace(folder, "its folder")
                raise AdapterError(f"cannot read its tokenizer: {cause:.500}") from error
        if loaded is None:
            raise AdapterError("it has a tokenizer's settings, but there is no vocabulary.")
        loaded.share(base)
        return loaded

    def _completed(self, own: Files) -> dict[str, bytes]:
        """With those of the base's files that fill a gap, and outrank none of its own."""
        lacking = ["config.json"]
        if own.keys().isdisjoint(VOCABULARY_FILES):
            lacking += _VOCABULARY
        if _CONFIG not in own:
            lacking += _SETTINGS
        files = {name: data for name in lacking if (data := self._base_file(name))} | dict(own)
        config = _object(files, _CONFIG)
        if _CONFIG not in own and "tokenizer.json" in files:
            config.pop("added_tokens_decoder", None)  # with it, the other settings go unread
        # Templates are run elsewhere, and a path would make transformers read another folder.
        kept = {
            key: value
            for key, value in config.items()
            if key not in ("chat_template", "vocab", "merges")
            and not key.endswith(("_file", "_files"))
        }
        return files | {_CONFIG: json.dumps(kept).encode()}

    def _base_file(self, name: str) -> bytes | None:
        path = self._folder / name
        return path.read_bytes() if path.is_file() else None


def _templates(files: Files) -> dict[str, str]:
    """By name. Only "default" and "tool_use" are ever picked."""
    found = {} if "chat_template.jinja" in files else _templates_in_json(files)
    for name, path in _TEMPLATE_FILES.items():
        if path in files:
            try:
                found[name] = files[path].decode("utf-8-sig").replace("\r\n", "\n")
            except UnicodeDecodeError as error:
                raise AdapterError(f"its {path} is not UTF-8: {error}.") from error
    return {name: found[name] for name in _TEMPLATE_FILES if found.get(name)}


def _templates_in_json(files: Files) -> dict[str, str]:
    for name in ("chat_template.json", _CONFIG):
        if (given := _object(files, name).get("chat_template")) is None:
            continue
        if isinstance(given, list):
            given = {str(x.get("name")): x.get("template") for x in given if isinstance(x, dict)}
        named = given if isinstance(given, dict) else {"default": given}
        if not isinstance(named.get("default"), str):
            raise AdapterError(f"chat_template in its {name} is no text, and has no default.")
        return {key: value for key, value in named.items() if isinstance(value, str)}
    return {}


def _end_tokens(files: Files) -> list[int] | None:
    if (given := _object(files, "generation_config.json").get("eos_token_id")) is None:
        return None
    ends = given if isinstance(given, list) else [given]
    if any(type(token) is not int for token in ends):
        raise AdapterError("eos_token_id in its generation_config.json must hold token ids.")
    return ends


def _object(files: Files, name: str) -> dict[str, Any]:
    try:
        fields = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"its {name} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise AdapterError(f"its {name} must hold a JSON object.")
    return fields
