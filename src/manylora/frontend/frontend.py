"""One model with its adapters: what the server, `LLM` and the benchmark all drive."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import count
from typing import Any, Self

import msgspec

from manylora.adapters.canonical import Adapter
from manylora.adapters.registry.name_store import NameStore
from manylora.adapters.registry.registry import Entry, Registry, check_directories
from manylora.checkpoint.source import find_folder
from manylora.engine.client import EngineClient
from manylora.engine.replicas import Replicas, connect
from manylora.frontend.base_model import Base
from manylora.frontend.choice import Choice
from manylora.frontend.generation import Generation
from manylora.frontend.multimodal.media import Shown
from manylora.frontend.progress import Progress, log_while_starting
from manylora.frontend.query import Chat, Query
from manylora.frontend.results import Result, Tokens
from manylora.frontend.selection import Selection, select
from manylora.frontend.structured.answer_format import detect_answer_format
from manylora.frontend.structured.grammars import Grammars
from manylora.frontend.text.adapter_tokenizers import AdapterTokenizers, TokenizerInfo
from manylora.frontend.text.chat_template import check_syntax
from manylora.frontend.text.prompts import Prompts
from manylora.frontend.text.tokenizer import Tokenizer, load_tokenizer
from manylora.frontend.trainer_weights import Weights
from manylora.spec.errors import AdapterError, EngineError, ModelError, RequestError
from manylora.spec.messages import Grammar, Image, Request
from manylora.spec.options import Quotas, TextOptions
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
MAX_GRAMMARS = 2**27  # characters in one call; each prompt may bring the engine another
MAX_COPIES = 2**30  # bytes of pixels in one call, for the samples after the first
Location = str | os.PathLike[str]
#: A folder, a hub id, or a function that makes the adapter, in the engine's dtype.
Source = Location | Callable[[], Adapter]


class Frontend:
    """Use it from one event loop: `await start()`, then the rest, then `await close()`.

    `async with` does the first and the last. The attributes below exist once it has started.
    """

    base: Base
    engine: EngineClient | Replicas
    registry: Registry
    prompts: Prompts
    tokenizers: AdapterTokenizers
    grammars: Grammars

    def __init__(
        self,
        settings: Settings,
        adapters: Mapping[str, Source] | None = None,
        names: Sequence[str] = (),
        lora_dirs: Sequence[Location] = (),
        state_dir: Location | None = None,
        quotas: Quotas = Quotas(),
        text: TextOptions = TextOptions(),
        pinned: Collection[str] = (),
        name_store: NameStore | None = None,
    ) -> None:
        """`adapters` are loaded at the start. `names` are the base model's, if not its source."""
        self.settings, self.quotas, self.text = settings, quotas, text
        self.names = tuple(names) or (settings.model,)
        self._first_adapters = dict(adapters or {})
        self._pinned = pinned  # of those
        self._lora_dirs = lora_dirs
        self._state_dir = state_dir
        self._name_store = name_store  # a cluster's names, in place of a state directory
        self._ids = count()
        self._ready = False

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        logger.info("reading the model's files, or downloading those that are not cached")
        with log_while_starting("loading the model"):
            await self._start()

    async def _start(self) -> None:
        try:
            check_directories(self._lora_dirs, self._state_dir)  # before the long wait, not after
            self.base = await asyncio.to_thread(Base, self.settings)
            self._adopt(await self._start_parts())
            if tokenizer := self.tokenizers.base.tokenizer:
                await self.engine.prepare(await self.grammars.file(tokenizer), self.base.spec.vocab)
            await self.registry.start()
            await self._load_first_adapters()
        except BaseException:
            await self.close()
            raise
        self._ready = True

    async def close(self) -> None:
        """End the engine's process. Open requests fail."""
        if hasattr(self, "engine"):
            await self.engine.close()
        for part in ("prompts", "tokenizers", "grammars", "registry"):
            if hasattr(self, part):
                getattr(self, part).close()

    def check_health(self) -> None:
        if not self._ready:
            raise EngineError("the model is still loading.")
        self.engine.check()

    async def load(
        self, name: str, source: Source | Weights, replace: bool = False, pinned: bool = False
    ) -> Entry:
        """`Weights` always replace, and the caller may change them once this has returned."""
        self.check_health()
        if isinstance(source, Weights):
            return await self.registry.push(name, source.config, source.tensors, pinned)
        return await self.registry.load(name, _plain(source), replace, pinned)

    async def unload(self, name: str) -> None:
        """Requests that run on the adapter finish on it."""
        self.check_health()
        await self.registry.remove(name)

    async def tokenize(
        self,
        prompt: str | Chat,
        adapter: str | None = None,
        add_special_tokens: bool | None = None,
        detail: bool = False,
    ) -> Tokens:
        """As a query's prompt would be, but of any length. `detail` adds spans and names."""
        tokenizer_info = await self.tokenizer_info(adapter)
        return await self.prompts.tokenize(prompt, tokenizer_info, add_special_tokens, detail)

    async def detokenize(
        self, ids: list[int], adapter: str | None = None, skip_special_tokens: bool = False
    ) -> str:
        return await self.prompts.detokenize(
            ids, await self.tokenizer_info(adapter), skip_special_tokens
        )

    async def tokenizer_info(self, adapter: str | None) -> TokenizerInfo:
        self.check_health()
        if adapter is None:
            return self.tokenizers.base
        with ExitStack() as stack:
            return (await self._hold([adapter], stack))[adapter][1]

    async def generate(self, queries: Sequence[Query]) -> list[Result]:
        """Each query's `n` results, in order."""
        async with self.stream(queries) as generation:
            return await generation.results()

    @asynccontextmanager
    async def stream(self, queries: Sequence[Query]) -> AsyncIterator[Generation]:
        """Start all the queries, or none if one is wrong. Leaving cancels what still runs."""
        self.check_health()
        with ExitStack() as stack:
            held = await self._hold([name for query in queries for name in query.names], stack)
            requests: list[Request] = []
            choices: dict[int, Choice] = {}
            grammar_size = pixels = copies = 0
            for index, query in enumerate(queries):
                self.check_health()
                try:
                    selection = select(query.adapter, held, self.tokenizers.base)
                    prompt, shown = await self.prompts.encode(query, selection.tokenizer_info)
                    selection = selection.invoked_by(prompt, self.base.spec.vocab)
                    tokenizer, digest = selection.tokenizer_info.tokenizer, selection.digest
                    layout = detect_answer_format(query, prompt, tokenizer, self.text)
                    grammar = await self.grammars.find(query, selection.tokenizer_info, layout)
                    size = sum(each.bytes for each in shown)
                    if (copies := copies + size * (query.sampling.n - 1)) > MAX_COPIES:
                        raise RequestError("n is too high for images this large; lower it.", "n")
                    if size:
                        hold = self.prompts.media.hold(size * query.sampling.n, waits=not pixels)
                        stack.callback(await hold)
                    pixels += size
                    images = await self.prompts.media.decode(shown)
                except RequestError as error:
                    if len(queries) == 1:
                        raise
                    raise RequestError(f"prompt {index}: {error}", error.param) from None
                grammar_size += len(grammar.text) if grammar else 0
                if grammar_size > MAX_GRAMMARS:
                    raise RequestError(
                        f"the constraints of all prompts have over {MAX_GRAMMARS} characters; "
                        "ask for fewer at once."
                    )
                for request in self._requests(query, prompt, selection, grammar, shown, images):
                    choices[request.id] = Choice(
                        len(requests), query, prompt, tokenizer, digest, layout
                    )
                    requests.append(request)
            generation = Generation(choices, self.engine.cancel)
            self.engine.submit(requests, generation.receive)
            stack.callback(generation.cancel)
            yield generation

    async def _hold(
        self, names: Sequence[str], stack: ExitStack
    ) -> dict[str, tuple[Entry, TokenizerInfo]]:
        """One version of each name, until `stack` closes."""
        held = {}
        for name in dict.fromkeys(names):
            entry = await self.registry.resolve(name)
            stack.callback(self.registry.release, entry)
            held[name] = entry, await self.tokenizers.find(entry)
        return held

    def _requests(
        self,
        query: Query,
        prompt: list[int],
        selection: Selection,
        grammar: Grammar | None,
        shown: list[Shown],
        images: tuple[Image, ...],
    ) -> list[Request]:
        sampling = query.sampling
        ends = () if sampling.ignore_eos and not grammar else selection.tokenizer_info.end_tokens
        if sampling.stop:  # they can be long, and the engine has no use for them
            sampling = msgspec.structs.replace(sampling, stop=())
        if constraint := sampling.constraint:  # likewise
            sampling = msgspec.structs.replace(sampling, **{constraint: None})
        turned = shown and self.base.spec.rope.axes
        positions = self.prompts.media.positions(shown, len(prompt)) if turned else b""
        return [
            Request(
                id=next(self._ids),
                prompt=prompt,
                sampling=sampling,
                adapters=selection.adapters,
                adapters_from=selection.start,
                sample=sample,
                end_tokens=tuple({*ends, *sampling.stop_token_ids}),
                salt=query.cache_salt,
                priority=query.priority,
                grammar=grammar,
                images=images,
                positions=positions,
            )
            for sample in range(sampling.n)
        ]

    async def _start_parts(self) -> Tokenizer | None:
        """Start the engine and load the tokenizer, side by side. The first failure ends both."""
        engine = asyncio.create_task(self._start_engine())
        tokenizer = asyncio.create_task(asyncio.to_thread(self._load_tokenizer))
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

    def _load_tokenizer(self) -> Tokenizer | None:
        source, template = self.text.tokenizer, self.text.chat_template
        self._text_folder = self.base.folder
        if source:
            self._text_folder = find_folder(source, "tokenizer_config.json")
        tokenizer = load_tokenizer(self._text_folder)
        if tokenizer is None and (source or template):
            raise ModelError(f"{source or self.settings.model} holds no tokenizer.")
        if tokenizer and template:
            check_syntax(template)
            tokenizer.templates = {"default": template}
        return tokenizer

    async def _start_engine(self) -> None:
        await asyncio.to_thread(self.base.fetch_weights)
        self.engine = connect(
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
        base, info = self.base, self.engine.info
        if tokenizer is None:
            logger.warning("The model has no tokenizer: prompts and answers are token ids only")
        self.prompts = Prompts(info.max_model_len, self.quotas, self.text, base.spec.vision)
        self.grammars = Grammars(self.quotas)
        self.tokenizers = AdapterTokenizers(
            self._text_folder, tokenizer, base.spec.vocab, base.end_tokens, self.quotas
        )

        def read(source: str) -> Adapter:
            adapter = base.read_adapter(source, info.dtype)
            self.tokenizers.check(adapter.text)
            return adapter

        self.registry = Registry(
            self.engine,
            read,
            partial(base.convert_adapter, dtype=info.dtype),
            self.names,
            lora_dirs=self._lora_dirs,
            state_dir=self._state_dir,
            name_store=self._name_store,
        )

    async def _load_first_adapters(self) -> None:
        with Progress("Loading adapters", len(self._first_adapters)) as progress:
            for done, (name, source) in enumerate(self._first_adapters.items()):
                progress.update(done)
                await self.registry.preload(name, _plain(source), name in self._pinned)


def _plain(source: Source) -> str | Callable[[], Adapter]:
    return source if callable(source) else os.fspath(source)
