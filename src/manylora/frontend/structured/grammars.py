"""From what a query's answer must follow to a `Grammar` that is known to compile in time."""

import asyncio
import hashlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from manylora.adapters.storage.blobs import StorageError
from manylora.frontend.lru_cache import LRUCache
from manylora.frontend.query import Chat, Query
from manylora.frontend.sandbox import Sandbox, SandboxError
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.messages import Grammar
from manylora.spec.options import Quotas

T = TypeVar("T")
MAX_CACHED = 256  # grammars and refusals
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Grammars:
    def __init__(self, quotas: Quotas) -> None:
        self._max_size = quotas.max_schema_size
        self._sandbox = Sandbox("manylora.frontend.structured.compiler", quotas.max_compile_seconds)
        self._outcomes: LRUCache[tuple[bool, str]] = LRUCache(MAX_CACHED)  # a grammar, or why not
        self._files: dict[int, tuple[str, Callable[[], object]]] = {}
        self._writing = threading.Lock()

    async def find(
        self, query: Query, tokenizer_info: TokenizerInfo, layout: AnswerFormat | None
    ) -> Grammar | None:
        sampling, layout = query.sampling, layout or AnswerFormat()
        kind = None if layout.call_required else sampling.constraint
        tools = _enforced_tools(query, layout)
        if not (kind or tools):
            return None
        param, value = kind or "tools", getattr(sampling, kind) if kind else None
        self._check_size([value, tools] if tools else value, param)
        ends = tokenizer_info.end_tokens or sampling.stop_token_ids
        if (tokenizer := tokenizer_info.tokenizer) is None or not ends:
            lack = "an end token" if tokenizer else "a tokenizer"
            raise RequestError(f"{param} needs {lack}, and this model has none.", param)
        if sampling.min_tokens:
            raise RequestError(f"{param} decides where the answer ends, not min_tokens.", param)
        await asyncio.sleep(0)  # a batch may bring thousands, and cached ones never wait
        path = await self.file(tokenizer)
        job = {"kind": kind, "value": value, "tools": tools, "layout": msgspec.to_builtins(layout)}
        job |= {"tokenizer": path, "vocab": tokenizer_info.vocab}
        key = hashlib.sha256(msgspec.json.encode(job)).hexdigest()
        good, text = self._outcomes.find(key) or await self._run(self._compile, key, job)
        if not good:
            raise RequestError(f"cannot enforce {param}: {text}", param)
        return Grammar(text, path, tokenizer_info.vocab)

    async def file(self, tokenizer: Tokenizer) -> str:
        """Its tokenizer.json, which lasts as long as the tokenizer. Each `Choice` holds that."""
        return self._written(tokenizer) or await self._run(self._write, tokenizer)

    def close(self) -> None:
        self._sandbox.close()
        for _, remove in list(self._files.values()):
            remove()

    async def _run(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._sandbox.threads, work, *args)

    def _check_size(self, value: Any, param: str) -> None:
        try:
            encoded = msgspec.json.encode(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{param} cannot be written as JSON: {error}", param) from None
        if (size := len(value if isinstance(value, str) else encoded.decode())) > self._max_size:
            raise RequestError(
                f"{param} has {size} characters; the limit is {self._max_size} "
                "(--max-schema-size).",
                param,
            )

    def _compile(self, key: str, job: dict[str, Any]) -> tuple[bool, str]:
        if outcome := self._outcomes.find(key):  # while it waited for a thread
            return outcome
        try:
            return self._outcomes.put(key, (True, self._sandbox.run(job)))
        except SandboxError as error:
            refusal = False, str(error)
            return self._outcomes.put(key, refusal) if error.repeats else refusal

    def _written(self, tokenizer: Tokenizer) -> str | None:
        found = self._files.get(id(tokenizer.token_bytes))
        return found[0] if found and os.path.exists(found[0]) else None  # systems sweep /tmp

    def _write(self, tokenizer: Tokenizer) -> str:
        """Tokenizers that differ only in their templates have the same `pieces`."""
        with self._writing:
            if written := self._written(tokenizer):
                return written
            key = id(tokenizer.token_bytes)
            try:
                folder = tempfile.mkdtemp(prefix="manylora-")
                remove = weakref.finalize(tokenizer.token_bytes, _remove, folder, self._files, key)
                (path := Path(folder, "tokenizer.json")).write_text(tokenizer.to_json(), "utf-8")
            except OSError as error:
                raise StorageError(f"cannot write a temporary file: {error.strerror}.") from error
            self._files[key] = str(path), remove
            return str(path)


def _remove(folder: str, files: dict[int, Any], key: int) -> None:
    files.pop(key, None)
    shutil.rmtree(folder, ignore_errors=True)


def _enforced_tools(query: Query, layout: AnswerFormat) -> dict[str, Any]:
    """The schema of each tool's arguments, if its calls have to go through a grammar."""
    if not layout.tool_format or not isinstance(query.prompt, Chat):
        return {}
    functions = query.prompt.functions()
    strict = any(function.get("strict") for function in functions.values())
    if not (layout.call_required or strict or query.sampling.constraint):
        return {}
    return {
        name: _arguments(function, layout.call_required) for name, function in functions.items()
    }


def _arguments(function: Mapping[str, Any], forced: bool) -> Mapping[str, Any]:
    if not (forced or function.get("strict")):
        return {"type": "object"}
    return {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
