"""Finds the `Grammar` that a query's answer must follow, and makes sure that it compiles in time.

A *query* is one prompt with its sampling parameters. A *sandbox* is a child process with limits on
time and memory.

A constraint is compiled on trial in a sandbox before the engine sees it. There are two *lanes*,
each with its own queue and processes. Every constraint starts in the quick lane, which gives it a
tenth of a second. One that needs more starts again in the slow lane, where it delays only other
slow ones. In both lanes the shortest waiting constraint goes first.
"""

import asyncio
import hashlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from manylora.adapters.storage.blobs import StorageError
from manylora.engine.shortest_first import ShortestFirstPool
from manylora.frontend.lru_cache import LRUCache
from manylora.frontend.query import Chat, Query
from manylora.frontend.sandbox import PROCESSES, Sandbox, SandboxError
from manylora.frontend.structured.answer_format import AnswerFormat
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.messages import Grammar
from manylora.spec.options import Quotas

MAX_CACHED = 256  # grammars and refusals
QUICK_SECONDS = 0.1  # of processor time
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class _Outcome:
    """What a trial compile gave: a grammar's text, or the reason why there is none."""

    text: str = ""
    refusal: str | None = None
    timed_out: bool = False


class _CompileLane:
    """Compiles jobs within one limit of time, and remembers the outcomes."""

    def __init__(self, seconds: float) -> None:
        self.sandbox = Sandbox("manylora.frontend.structured.compiler", seconds)
        self._threads = ShortestFirstPool(PROCESSES, "manylora-grammar")
        self._outcomes: LRUCache[_Outcome] = LRUCache(MAX_CACHED)

    async def compile(self, key: str, job: dict[str, Any], size: int) -> _Outcome:
        """`key` identifies the job, and `size`, its constraint's characters, orders the queue.

        A caller that is cancelled leaves the queue.
        """
        cached = self._outcomes.find(key)
        if cached:
            return cached
        return await asyncio.wrap_future(self._threads.submit(size, partial(self._run, key, job)))

    def close(self) -> None:
        self._threads.close()
        self.sandbox.close()

    def _run(self, key: str, job: dict[str, Any]) -> _Outcome:
        cached = self._outcomes.find(key)  # an equal job may have run while this one waited
        if cached:
            return cached
        try:
            outcome = _Outcome(text=self.sandbox.run(job))
        except SandboxError as error:
            outcome = _Outcome(refusal=str(error), timed_out=error.timed_out)
            if not error.repeats:  # The job may succeed next time, so the failure is not cached.
                return outcome
        return self._outcomes.put(key, outcome)


class Grammars:
    """Use it from one event loop, and `close` it."""

    def __init__(self, quotas: Quotas) -> None:
        self._max_size = quotas.max_schema_size
        self._quick = _CompileLane(min(QUICK_SECONDS, quotas.max_compile_seconds))
        self._slow = _CompileLane(quotas.max_compile_seconds)
        self._files = _TokenizerFiles()

    async def find(
        self, query: Query, tokenizer_info: TokenizerInfo, answer_format: AnswerFormat | None
    ) -> Grammar | None:
        """The query's grammar, or None if its answer is free. Raises `RequestError`."""
        sampling = query.sampling
        answer_format = answer_format or AnswerFormat()
        # A constraint applies to the answer's text, and an answer that must be calls has none.
        kind = None if answer_format.call_required else sampling.constraint
        tools = _enforced_tools(query, answer_format)
        if not (kind or tools):
            return None
        param = kind or "tools"
        value = getattr(sampling, kind) if kind else None
        size = self._checked_size([value, tools] if tools else value, param)
        if tokenizer_info.tokenizer is None:
            raise RequestError(f"{param} needs a tokenizer, and this model has none.", param)
        if not (tokenizer_info.end_tokens or sampling.stop_token_ids):
            raise RequestError(f"{param} needs an end token, and this model has none.", param)
        if sampling.min_tokens:
            raise RequestError(f"{param} decides where the answer ends, not min_tokens.", param)
        # Yield to other requests: a batch may bring thousands of queries that all hit the cache.
        await asyncio.sleep(0)
        path = await self.file(tokenizer_info.tokenizer)
        job = {
            "kind": kind,
            "value": value,
            "tools": tools,
            # The schemas that are enforced are in `tools`, and only those count against the limit.
            "answer_format": msgspec.to_builtins(replace(answer_format, parameters={})),
            "tokenizer": path,
            "vocab": tokenizer_info.vocab,
        }
        key = hashlib.sha256(msgspec.json.encode(job)).hexdigest()
        outcome = await self._quick.compile(key, job, size)
        slow = outcome.timed_out
        if slow:
            outcome = await self._slow.compile(key, job, size)
        if outcome.refusal is not None:
            raise RequestError(f"cannot enforce {param}: {outcome.refusal}", param)
        return Grammar(outcome.text, path, tokenizer_info.vocab, slow)

    async def file(self, tokenizer: Tokenizer) -> str:
        """The path of a tokenizer.json from which other processes can load this tokenizer.

        The file lasts as long as the tokenizer, which each open request's `Choice` keeps alive.
        """
        return self._files.find(tokenizer) or await asyncio.to_thread(self._files.write, tokenizer)

    def close(self) -> None:
        self._quick.close()
        self._slow.close()
        self._files.close()

    def _checked_size(self, constraint: Any, param: str) -> int:
        """Count a constraint's characters, and refuse it if they are too many."""
        try:
            encoded = msgspec.json.encode(constraint)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{param} cannot be written as JSON: {error}", param) from None
        size = len(constraint if isinstance(constraint, str) else encoded.decode())
        if size > self._max_size:
            raise RequestError(
                f"{param} has {size} characters; the limit is {self._max_size} "
                "(--max-schema-size).",
                param,
            )
        return size


class _TokenizerFiles:
    """A temporary tokenizer.json for each vocabulary, removed when that is garbage collected.

    Tokenizers that differ only in their chat templates share one `token_bytes` object, so that
    object's identity stands for the vocabulary.
    """

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self._removers: dict[int, Callable[[], object]] = {}
        self._writing = threading.Lock()

    def find(self, tokenizer: Tokenizer) -> str | None:
        path = self._paths.get(id(tokenizer.token_bytes))
        if path and os.path.exists(path):  # some systems delete old temporary files
            return path
        return None

    def write(self, tokenizer: Tokenizer) -> str:
        with self._writing:
            written = self.find(tokenizer)
            if written:
                return written
            key = id(tokenizer.token_bytes)
            try:
                folder = tempfile.mkdtemp(prefix="manylora-")
                remover = weakref.finalize(tokenizer.token_bytes, self._remove, key, folder)
                path = Path(folder, "tokenizer.json")
                path.write_text(tokenizer.to_json(), "utf-8")
            except OSError as error:
                raise StorageError(f"cannot write a temporary file: {error.strerror}.") from error
            self._paths[key] = str(path)
            self._removers[key] = remover
            return str(path)

    def close(self) -> None:
        for remove in list(self._removers.values()):
            remove()

    def _remove(self, key: int, folder: str) -> None:
        self._paths.pop(key, None)
        self._removers.pop(key, None)
        shutil.rmtree(folder, ignore_errors=True)


def _enforced_tools(query: Query, answer_format: AnswerFormat) -> dict[str, Any]:
    """The schema of each tool's arguments, or nothing if calls need not go through a grammar.

    With a constraint on the text they always must, or its grammar would rule out every call.
    """
    if not answer_format.tool_format or not isinstance(query.prompt, Chat):
        return {}
    functions = query.prompt.functions()
    required = answer_format.call_required
    any_strict = any(function.get("strict") for function in functions.values())
    if not (required or any_strict or query.sampling.constraint):
        return {}
    return {name: _arguments_schema(function, required) for name, function in functions.items()}


def _arguments_schema(function: Mapping[str, Any], call_required: bool) -> Mapping[str, Any]:
    """A tool's `parameters` if they are enforced, and otherwise any object."""
    if not (call_required or function.get("strict")):
        return {"type": "object"}
    return {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
