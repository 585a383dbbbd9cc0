"""The tokenizer, chat templates and end tokens that each adapter is served with.

An adapter may bring *text files*: a tokenizer, chat templates or a generation_config.json. The base
model supplies whatever it does not bring. An *end token* is one that ends an answer. An `Entry` is
one loaded version of an adapter, and has those files in `text`. An adapter's template is not
trusted, so it runs in a `Sandbox`: a child process with limits on time and memory.
"""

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

import msgspec

from manylora.adapters.registry.registry import Entry
from manylora.frontend.lru_cache import LRUCache
from manylora.frontend.sandbox import Sandbox
from manylora.frontend.text import chat_rendering, tenant_tokenizers
from manylora.frontend.text.tokenizer import VOCABULARY_FILES, Tokenizer, load_tokenizer
from manylora.spec.errors import AdapterError, ModelError
from manylora.spec.options import Quotas

Files = Mapping[str, bytes]  # contents by name
MAX_TOKENIZERS = 16  # loaded at once, beside the base's and those of running requests
_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY_FILES = (*VOCABULARY_FILES, "merges.txt")
_TOKENS_MAP = "special_tokens_map.json"
_SETTINGS_FILES = (_TOKENIZER_CONFIG, _TOKENS_MAP, "added_tokens.json")
#: The settings, besides special tokens, that may be more than a number or a switch.
_TEXT_SETTINGS = ("added_tokens_decoder", "backend", "prepend_scheme", "replacement")
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


@dataclass(frozen=True)
class TokenizerInfo:
    """What a request needs to know about tokens, for the base model or for one adapter."""

    tokenizer: Tokenizer | None  # None if the model's folder has none
    vocab: int  # token ids are below it
    end_tokens: frozenset[int] = frozenset()

    @classmethod
    def of(
        cls, tokenizer: Tokenizer | None, vocab: int, end_tokens: Collection[int]
    ) -> "TokenizerInfo":
        """Make one whose end tokens include the tokenizer's EOS token."""
        candidates = set(end_tokens)
        if tokenizer and tokenizer.eos is not None:
            candidates.add(tokenizer.eos)
        # An id outside the vocabulary is never sampled, so leaving it out changes nothing.
        return cls(tokenizer, vocab, frozenset(i for i in candidates if 0 <= i < vocab))


@dataclass(frozen=True)
class _ParsedFiles:
    """What an adapter's text files say. The tokenizer is large, so it is only referred to."""

    tokenizer_key: str | None  # the digest of its tokenizer's files, if it has any
    templates: dict[str, str]
    end_tokens: Collection[int]


class AdapterTokenizers:
    """Finds each adapter's `TokenizerInfo`. Adapters with equal files share a tokenizer."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer | None,
        vocab: int,
        end_tokens: Collection[int],
        quotas: Quotas = Quotas(),
    ) -> None:
        """The first four arguments describe the base model."""
        self.base = TokenizerInfo.of(tokenizer, vocab, end_tokens)
        self._base_folder = folder
        self._base_end_tokens = end_tokens
        self._parsed: WeakKeyDictionary[Entry, _ParsedFiles] = WeakKeyDictionary()
        self._tokenizers: LRUCache[Tokenizer] = LRUCache(MAX_TOKENIZERS)
        self._sandbox = Sandbox(chat_rendering.__name__, quotas.max_template_seconds)
        # Loading a tokenizer takes up to seconds, so the threads that encode prompts do not do it.
        self._threads = ThreadPoolExecutor(2, "manylora-tokenizers")

    def check(self, files: Files) -> None:
        """Raise `AdapterError` unless an adapter's text files can be served. It blocks."""
        if not files:
            return
        parsed, tokenizer = self._read(files)
        tokenizer = self._with_templates(tokenizer, parsed.templates)
        # Only the base model's tokenizer has no sandbox, and its templates need no trial.
        if tokenizer and tokenizer.sandbox:
            fault = tokenizer.find_template_fault(self._sandbox)
            if fault:
                raise AdapterError(f"its chat template is broken: {fault}")

    async def check_tenants_files(self, files: Mapping[str, Path | bytes]) -> None:
        """Raise `NotAllowedError` if a tenant's uploaded tokenizer files could stall the server.

        Tokenizers have no sandbox, so a tenant must keep the base model's normalizer, pre-tokenizer
        and the like. Only uploads that are not a tenant's may change those.
        """
        check = tenant_tokenizers.check_tenants_files
        await asyncio.get_running_loop().run_in_executor(
            self._threads, check, files, self._base_folder, self.base.tokenizer
        )

    async def find(self, entry: Entry) -> TokenizerInfo:
        """Return an adapter's `TokenizerInfo`, which equals `base` if its files change nothing."""
        vocab = entry.vocab or self.base.vocab
        if not entry.text:
            return TokenizerInfo.of(self.base.tokenizer, vocab, self._base_end_tokens)
        parsed, tokenizer = self._cached(entry) or await self._read_in_thread(entry)
        tokenizer = self._with_templates(tokenizer, parsed.templates)
        return TokenizerInfo.of(tokenizer, vocab, parsed.end_tokens)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._sandbox.close()

    def _cached(self, entry: Entry) -> tuple[_ParsedFiles, Tokenizer | None] | None:
        """Return what `_read` gave for this adapter, unless its tokenizer has been evicted."""
        parsed = self._parsed.get(entry)
        if parsed is None:
            return None
        if parsed.tokenizer_key is None:
            return parsed, self.base.tokenizer
        tokenizer = self._tokenizers.find(parsed.tokenizer_key)
        return None if tokenizer is None else (parsed, tokenizer)

    async def _read_in_thread(self, entry: Entry) -> tuple[_ParsedFiles, Tokenizer | None]:
        loop = asyncio.get_running_loop()
        try:
            parsed, tokenizer = await loop.run_in_executor(self._threads, self._read, entry.text)
        except AdapterError as error:
            raise AdapterError(f'adapter "{entry.name}": {error}') from error
        self._parsed[entry] = parsed
        return parsed, tokenizer

    def _with_templates(
        self, tokenizer: Tokenizer | None, adapter_templates: dict[str, str]
    ) -> Tokenizer | None:
        """Give a tokenizer an adapter's templates. Return the base's if the two then act alike."""
        if tokenizer is None:
            return None
        base = self.base.tokenizer
        base_templates = base.templates if base else {}
        adapter_default = adapter_templates.get("default")
        if adapter_default in (None, base_templates.get("default")):
            templates = base_templates | adapter_templates
        else:
            # The base's template for tools would not go with another default template.
            templates = adapter_templates
        combined = tokenizer.with_templates(templates, self._sandbox)
        return base if base and combined.acts_like(base) else combined

    def _read(self, files: Files) -> tuple[_ParsedFiles, Tokenizer | None]:
        """Parse an adapter's text files, and load its tokenizer or take the base's. It blocks."""
        end_tokens = _read_end_tokens(files)
        if end_tokens is None:
            end_tokens = self._base_end_tokens
        templates = _read_templates(files)

        names = (*_VOCABULARY_FILES, *_SETTINGS_FILES)
        tokenizer_files = {name: files[name] for name in names if name in files}
        if not tokenizer_files:
            return _ParsedFiles(None, templates, end_tokens), self.base.tokenizer
        key = _digest(tokenizer_files)
        tokenizer = self._tokenizers.find_or_create(key, lambda: self._load(tokenizer_files))
        return _ParsedFiles(key, templates, end_tokens), tokenizer

    def _load(self, tokenizer_files: Files) -> Tokenizer:
        """Load an adapter's tokenizer, by way of a temporary folder for transformers to read."""
        base = self.base.tokenizer
        if base and all(self._base_file(name) == data for name, data in tokenizer_files.items()):
            return base
        with tempfile.TemporaryDirectory(prefix="manylora-tokenizer-") as folder:
            for name, data in self._complete_from_base(tokenizer_files).items():
                Path(folder, name).write_bytes(data)
            try:
                loaded = load_tokenizer(Path(folder))
            except ModelError as error:
                cause = f"{error.__cause__ or error}".replace(folder, "its folder")
                raise AdapterError(f"cannot read its tokenizer: {cause:.500}") from error
        if loaded is None:
            raise AdapterError("it has a tokenizer's settings, but there is no vocabulary.")
        if base:
            loaded.share_backend_if_equal(base)
        return loaded

    def _complete_from_base(self, adapter_files: Files) -> dict[str, bytes]:
        """Add those of the base's files that fill a gap and override none of the adapter's."""
        has_config = _TOKENIZER_CONFIG in adapter_files
        from_base = ["config.json"]
        if adapter_files.keys().isdisjoint(VOCABULARY_FILES):
            from_base += _VOCABULARY_FILES
        if not has_config:
            from_base += _SETTINGS_FILES
        files = {}
        for name in from_base:
            data = self._base_file(name)
            if data:
                files[name] = data
        files.update(adapter_files)

        config = _read_json_object(files, _TOKENIZER_CONFIG)
        if not has_config and "tokenizer.json" in files:
            # With this key in the base's config, transformers would not read the adapter's
            # special_tokens_map.json and added_tokens.json.
            config.pop("added_tokens_decoder", None)
        files[_TOKENIZER_CONFIG] = _without_paths(config)
        if _TOKENS_MAP in files:
            files[_TOKENS_MAP] = _without_paths(_read_json_object(files, _TOKENS_MAP))
        if "tokenizer.json" in adapter_files:
            _check_vocabulary(adapter_files["tokenizer.json"])
        return files

    def _base_file(self, name: str) -> bytes | None:
        path = self._base_folder / name
        return path.read_bytes() if path.is_file() else None


def _without_paths(settings: dict[str, Any]) -> bytes:
    """The settings as JSON, with only those that cannot name a file on this machine.

    transformers hands every setting to the tokenizer's class, which opens some strings as paths.
    An adapter could otherwise make the server read any of its files.
    """
    kept = {}
    for key, value in settings.items():
        if key in ("vocab", "merges") or key.endswith(("_file", "_files")):
            continue
        is_plain = value is None or isinstance(value, int | float)
        is_tokenizer = key == "tokenizer_class" and "Tokenizer" in str(value)
        if is_plain or is_tokenizer or key in _TEXT_SETTINGS or key.endswith(("_token", "_tokens")):
            kept[key] = value
    return json.dumps(kept).encode()


def _check_vocabulary(tokenizer_json: bytes) -> None:
    """Refuse a vocabulary that is a text, which transformers would open as a path."""
    try:
        fields = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
        model = msgspec.json.decode(fields.get("model", b"{}"), type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise AdapterError(f"cannot read its tokenizer: {error}") from error
    if bytes(model.get("vocab", b"")).startswith(b'"'):
        raise AdapterError("the vocab in its tokenizer.json must list tokens, and is a text.")


def _digest(files: Files) -> str:
    hashes = [(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()


def _read_templates(files: Files) -> dict[str, str]:
    """Return the templates named "default" and "tool_use", the only ones that are ever used."""
    found = {} if "chat_template.jinja" in files else _read_templates_in_json(files)
    for name, path in _TEMPLATE_FILES.items():
        if path in files:
            try:
                found[name] = files[path].decode("utf-8-sig").replace("\r\n", "\n")
            except UnicodeDecodeError as error:
                raise AdapterError(f"its {path} is not UTF-8: {error}.") from error
    return {name: found[name] for name in _TEMPLATE_FILES if found.get(name)}


def _read_templates_in_json(files: Files) -> dict[str, str]:
    """Read the older `chat_template` field: one template, or a list or an object of named ones."""
    for file_name in ("chat_template.json", _TOKENIZER_CONFIG):
        field = _read_json_object(files, file_name).get("chat_template")
        if field is None:
            continue
        if isinstance(field, list):
            items = [item for item in field if isinstance(item, dict)]
            named = {str(item.get("name")): item.get("template") for item in items}
        elif isinstance(field, dict):
            named = field
        else:
            named = {"default": field}
        if not isinstance(named.get("default"), str):
            raise AdapterError(f"chat_template in its {file_name} is no text, and has no default.")
        return {name: source for name, source in named.items() if isinstance(source, str)}
    return {}


def _read_end_tokens(files: Files) -> Collection[int] | None:
    """Return the end tokens in generation_config.json, or None if it names none."""
    field = _read_json_object(files, "generation_config.json").get("eos_token_id")
    if field is None:
        return None
    end_tokens = field if isinstance(field, list) else [field]
    if any(type(token) is not int for token in end_tokens):
        raise AdapterError("eos_token_id in its generation_config.json must hold token ids.")
    return end_tokens


def _read_json_object(files: Files, name: str) -> dict[str, Any]:
    """Parse one of the files. A missing one counts as an empty object."""
    return tenant_tokenizers.parse_json_object(name, files.get(name, b"{}"))
