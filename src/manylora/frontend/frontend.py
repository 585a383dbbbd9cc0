"""One model with its adapters: what the server, `LLM` and the benchmark all drive."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import count
from typing import Any, Self

import msgspec

from manylora.adapters.canonical import Adapter
from manylora.adapters.registry import Entry, Registry
from manylora.engine.client import EngineClient
from manylora.frontend.base import Base
from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.progress import Progress
from manylora.frontend.prompts import Prompts
from manylora.frontend.query import Query
from manylora.frontend.results import Result
from manylora.frontend.text import Pieces
from manylora.frontend.tokenizer import Tokenizer, load_tokenizer
from manylora.spec.errors import AdapterError, EngineError, RequestError
from manylora.spec.messages import Request
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
#: A folder, a hub id, or a function that makes the adapter, in the engine's dtype.
Source = str | os.PathLike[str] | Callable[[], Adapter]


class Frontend:
    """Use it from one event loop: `await start()`, then the rest, then `await close()`.

    `async with` does the first and the last. The attributes below exist once it has started.
    """

    base: Base
    engine: EngineClient
    registry: Registry
    prompts: Prompts
    pieces: Pieces | None  # None without a tokenizer

    def __init__(
        self,
        settings: Settings,
        adapters: Mapping[str, Source] | None = None,
        names: Sequence[str] = (),
    ) -> None:
        """`adapters` are loaded at the start. `names` are the base model's, if not its source."""
        self.settings = settings
        self.names = tuple(names) or (settings.model,)
        self._first_adapters = dict(adapters or {})
        self._end_tokens: set[int] = set()
        self._ids = count()
        self._ready = False

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        try:
            self.base = await asyncio.to_thread(Base, self.settings)
            self._adopt(await self._start_parts())
            await self._load_first_adapters()
        except BaseException:
            await self.close()
            raise
        self._ready = True

    async def close(self) -> None:
        """End the engine's process. Open requests fail."""
        if hasattr(self, "engine"):
            await self.engine.close()
        if hasattr(self, "prompts"):
            self.prompts.close()

    def check_health(self) -> None:
        if not self._ready:
            raise EngineError("the model is still loading.")
        if self.engine.ended.done():
            raise EngineError(self.engine.ended.result())

    async def load(self, name: str, source: Source, replace: bool = False) -> Entry:
        self.check_health()
        return await self._load(name, source, replace)

    def unload(self, name: str) -> None:
        """Requests that run on the adapter finish on it."""
        self.check_health()
        self.registry.unload(name)

    async def generate(self, queries: Sequence[Query]) -> list[Result]:
        """Each query's `n` results, in order."""
        async with self.stream(queries) as generation:
            return await generation.results()

    @asynccontextmanager
    async def stream(self, queries: Sequence[Query]) -> AsyncIterator[Generation]:
        """Start all the queries, or none if one is wrong. Leaving cancels what still runs."""
        self.check_health()
        with ExitStack() as stack:
            digests: dict[str | None, str | None] = {None: None}
            for name in (query.adapter for query in queries):
                if name is not None and name not in digests:
                    entry = self.registry.acquire(name)
                    stack.callback(self.registry.release, entry)
                    digests[name] = entry.digest
            requests: list[Request] = []
            choices: dict[int, Choice] = {}
            for query, prompt in zip(queries, await self._encode(queries), strict=True):
                for request in self._requests(query, prompt, digests[query.adapter]):
                    choices[request.id] = Choice(len(requests), query, prompt, self.pieces)
                    requests.append(request)
            generation = Generation(choices, self.engine.cancel)
            self.engine.submit(requests, generation.receive)
            stack.callback(generation.cancel)
            yield generation

    async def _encode(self, queries: Sequence[Query]) -> list[list[int]]:
        prompts: list[list[int]] = []
        for query in queries:
            self.check_health()
            try:
                prompts.append(await self.prompts.encode(query))
            except RequestError as error:
                if len(queries) == 1:
                    raise
                raise RequestError(f"prompt {len(prompts)}: {error}", error.param) from None
        return prompts

    def _requests(self, query: Query, prompt: list[int], digest: str | None) -> list[Request]:
        sampling = query.sampling
        ends = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._end_tokens)}
        if sampling.stop:  # they can be long, and the engine has no use for them
            sampling = msgspec.structs.replace(sampling, stop=())
        return [
            Request(
                id=next(self._ids),
                prompt=prompt,
                sampling=sampling,
                adapters=((digest, 1.0),) if digest else (),
                sample=sample,
                end_tokens=tuple(ends),
                salt=query.cache_salt,
            )
            for sample in range(sampling.n)
        ]

    async def _start_parts(self) -> Tokenizer | None:
        """Start the engine and load the tokenizer, side by side. The first failure ends both."""
        engine = asyncio.create_task(self._start_engine())
        tokenizer = asyncio.create_task(asyncio.to_thread(load_tokenizer, self.base.folder))
        tasks: set[asyncio.Task[Any]] = {engine, tokenizer, asyncio.create_task(self._rehearse())}
        pending = tasks
        try:
            while pending & {engine, tokenizer}:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return tokenizer.result()

    async def _start_engine(self) -> None:
        await asyncio.to_thread(self.base.fetch_weights)
        self.engine = EngineClient(
            self.settings, self.base.folder, lambda digest: self.registry.fetch(digest)
        )
        await self.engine.start()

    async def _rehearse(self) -> None:
        """Read the first adapters while the engine starts, so that a bad one fails at once."""
        for name, source in self._first_adapters.items():
            if not callable(source):
                try:
                    await asyncio.to_thread(self.base.read_adapter, os.fspath(source), "float32")
                except AdapterError as error:
                    raise type(error)(f'adapter "{name}": {error}') from error

    def _adopt(self, tokenizer: Tokenizer | None) -> None:
        info, vocab = self.engine.info, self.base.spec.vocab
        read = partial(self.base.read_adapter, dtype=info.dtype)
        self.registry = Registry(self.engine, read, self.names)
        self.prompts = Prompts(tokenizer, vocab, info.max_model_len)
        self.pieces = tokenizer.pieces if tokenizer else None
        if tokenizer is None:
            logger.warning("The model has no tokenizer: prompts and answers are token ids only")
        ends = {*self.base.end_tokens, tokenizer.eos if tokenizer else None}
        # An id outside the vocabulary is never sampled, so leaving it out changes nothing.
        self._end_tokens = {token for token in ends if token is not None and 0 <= token < vocab}

    async def _load_first_adapters(self) -> None:
        with Progress("Loading adapters", len(self._first_adapters)) as progress:
            for done, (name, source) in enumerate(self._first_adapters.items()):
                progress.update(done)
                await self._load(name, source, replace=False)

    async def _load(self, name: str, source: Source, replace: bool) -> Entry:
        given = source if callable(source) else os.fspath(source)
        return await self.registry.load(name, given, replace)
