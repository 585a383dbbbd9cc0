"""One model with its adapters: what the server, `LLM` and the benchmark all drive.

A `Query` is one prompt with its sampling parameters and its adapter. The *registry* maps adapters'
names to *entries*, each of which is one version of a name. The engine knows no names, only
*digests*, which are hashes of adapters' content. A *tenant* is a customer of the server, with its
own keys and adapters.
"""

import asyncio
import copy
import logging
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import count
from typing import Any, Self

from manylora.adapters.canonical import Adapter
from manylora.adapters.names.rules import naming_errors
from manylora.adapters.names.store import NameStore
from manylora.adapters.registry.loader import AlreadyRead
from manylora.adapters.registry.registry import Entry, Registry, check_directories
from manylora.adapters.registry.view import AdapterView
from manylora.checkpoint.source import find_folder
from manylora.engine.front.client import EngineClient
from manylora.engine.front.replicas import Replicas, connect
from manylora.frontend.base_model import Base
from manylora.frontend.generation import Generation
from manylora.frontend.library.trainer_weights import Weights
from manylora.frontend.progress import Progress, log_while_starting
from manylora.frontend.query import Chat, Query
from manylora.frontend.read_ahead import read_ahead
from manylora.frontend.results import Result, Tokens
from manylora.frontend.structured.grammars import Grammars
from manylora.frontend.submission import HeldAdapters, Submission
from manylora.frontend.text.adapter_tokenizers import AdapterTokenizers, TokenizerInfo
from manylora.frontend.text.chat_template import check_syntax
from manylora.frontend.text.prompts import Prompts
from manylora.frontend.text.tokenizer import Tokenizer, load_tokenizer
from manylora.spec.errors import EngineError, ModelError, RequestError
from manylora.spec.options import DEFAULT_KEEP_VERSIONS, Quotas, TextOptions
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")
Location = str | os.PathLike[str]
#: A folder, a hub id, or a function that makes the adapter, in the engine's dtype.
Source = Location | Callable[[], Adapter]


class Frontend:
    """The text side of a model, with its adapters' names and the engine that runs it.

    Use it from one event loop: `await start()`, then the rest, then `await close()`. `async with`
    does the first and the last. The attributes below exist once it has started.
    """

    base: Base
    engine: EngineClient | Replicas
    registry: Registry
    adapters: AdapterView  # says what the names in queries stand for, and whose the queries are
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
        first_name_is_free: bool = False,
        keep_versions: int = DEFAULT_KEEP_VERSIONS,
    ) -> None:
        """`adapters` are loaded at the start, and those named in `pinned` stay on the device.

        `names` are what requests call the base model; by default, its folder or hub id. With
        `first_name_is_free`, an adapter may take the first of them, as prime-rl's does.

        The subfolders of `lora_dirs` are further adapters, which are read at their first use.
        `state_dir` keeps loaded names across restarts. Replacing an adapter keeps `keep_versions`
        earlier versions of its name.
        """
        self.settings = settings
        self.quotas = quotas
        self.text = text
        self.names = tuple(names) or (settings.model,)
        self._reserved_names = self.names[1:] if first_name_is_free else self.names
        self._initial_adapters = dict(adapters or {})
        self._pinned = pinned
        self._lora_dirs = lora_dirs
        self._state_dir = state_dir
        self._name_store = name_store  # a cluster's names, in place of a state directory
        self._keep_versions = keep_versions
        self._request_ids = count()
        self.has_started = False

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Load the model, its tokenizer and the initial adapters. A failure closes everything."""
        logger.info("reading the model's files, or downloading those that are not cached")
        with log_while_starting("loading the model"):
            try:
                # Wrong directories should be reported before the long wait, and not after it.
                check_directories(self._lora_dirs, self._state_dir)
                self.base = await asyncio.to_thread(Base, self.settings)
                tokenizer, already_read = await self._start_engine_and_read_files()
                self._create_parts(tokenizer)
                if tokenizer is not None:
                    # Loaded now, the tokenizer does not delay the first step that has a grammar.
                    tokenizer_file = await self.grammars.file(tokenizer)
                    await self.engine.prepare(tokenizer_file, self.base.spec.vocab)
                await self.registry.start()
                await self._load_initial_adapters(already_read)
            except BaseException:
                await self.close()
                raise
        self.has_started = True

    async def close(self) -> None:
        """End the engine's process. Open requests fail."""
        if hasattr(self, "engine"):  # a start that failed has made only some of the parts
            await self.engine.close()
        for part in ("prompts", "tokenizers", "grammars", "registry"):
            if hasattr(self, part):
                getattr(self, part).close()

    def seen_through(self, view: AdapterView) -> Self:
        """The same frontend for one caller, whose queries can name only what `view` shows."""
        seen = copy.copy(self)
        seen.adapters = view
        if view.tenant is not None:
            seen.prompts = self.prompts.for_tenant(view.tenant.uid)
        del seen.registry  # so that a route which goes around the view fails, and shows nothing
        return seen

    def shown_path(self, path: str) -> str:
        """What a response may show for `path`, the model's or its tokenizer's folder or hub id.

        A tenant is not shown the server's paths, and gets the model's served name in their place.
        """
        return path if self.adapters.tenant is None else self.names[0]

    def check_health(self) -> None:
        """Raise `EngineError` unless it has started and its engine is alive."""
        if not self.has_started:
            raise EngineError("the model is still loading.")
        self.engine.check()

    async def load(
        self, name: str, source: Source | Weights, replace: bool = False, pinned: bool = False
    ) -> Entry:
        """Load an adapter under this name.

        `Weights` always replace, and the caller may change its tensors once this has returned.
        """
        self.check_health()
        if isinstance(source, Weights):
            return await self.registry.push(name, source.config, source.tensors, pinned)
        return await self.registry.load(name, _registry_source(source), replace, pinned)

    async def unload(self, name: str) -> None:
        """Remove a name. Requests that run on its adapter finish on it."""
        self.check_health()
        await self.registry.remove(name)

    async def tokenize(
        self,
        prompt: str | Chat,
        adapter: str | None = None,
        add_special_tokens: bool | None = None,
        detail: bool = False,
    ) -> Tokens:
        """Tokenize as for a query, but also beyond the context.

        `detail` adds each token's span of characters, and its spelling in the vocabulary.
        """
        tokenizer_info = await self.tokenizer_info(adapter)
        return await self.prompts.tokenize(prompt, tokenizer_info, add_special_tokens, detail)

    async def detokenize(
        self, ids: list[int], adapter: str | None = None, skip_special_tokens: bool = False
    ) -> str:
        tokenizer_info = await self.tokenizer_info(adapter)
        return await self.prompts.detokenize(ids, tokenizer_info, skip_special_tokens)

    async def tokenizer_info(self, adapter: str | None) -> TokenizerInfo:
        """The tokenizer, vocabulary and end tokens of an adapter, or of the base model."""
        self.check_health()
        if adapter is None:
            return self.tokenizers.base
        with ExitStack() as stack:
            held = await self._hold_adapters([adapter], stack)
            _, tokenizer_info = held[adapter]
            return tokenizer_info

    async def generate(self, queries: Sequence[Query]) -> list[Result]:
        """Each query's `n` results, in order."""
        async with self.stream(queries) as generation:
            return await generation.results()

    @asynccontextmanager
    async def stream(self, queries: Sequence[Query]) -> AsyncIterator[Generation]:
        """Start all the queries, or none if one is wrong. Leaving cancels what still runs."""
        self.check_health()
        with ExitStack() as stack:
            names = [name for query in queries for name in query.names]
            submission = Submission(
                model=self.base.spec,
                prompts=self.prompts,
                grammars=self.grammars,
                text=self.text,
                settings=self.settings,
                base_tokenizer=self.tokenizers.base,
                base_head=self.base.head,
                adapters=await self._hold_adapters(names, stack),
                tenant=self.adapters.tenant,
                request_ids=self._request_ids,
                stack=stack,
            )
            for index, query in enumerate(queries):
                self.check_health()
                try:
                    await submission.add(query)
                except RequestError as error:
                    if len(queries) == 1:
                        raise
                    raise RequestError(f"prompt {index}: {error}", error.param) from None
            generation = Generation(submission.choices, self.engine.cancel)
            self.engine.submit(submission.requests, generation.receive)
            stack.callback(generation.cancel)
            yield generation

    async def _hold_adapters(self, names: Sequence[str], stack: ExitStack) -> HeldAdapters:
        """Keep the present version of each name loaded until `stack` closes."""
        held = {}
        for name in dict.fromkeys(names):
            entry = await self.adapters.resolve(name)
            stack.callback(self.adapters.release, entry)
            held[name] = entry, await self.tokenizers.find(entry)
        return held

    # Starting

    async def _start_engine_and_read_files(self) -> tuple[Tokenizer | None, dict[str, AlreadyRead]]:
        """Load the tokenizer and read initial adapters meanwhile. The first failure ends all."""
        paths = {
            name: os.fspath(source)
            for name, source in self._initial_adapters.items()
            if not callable(source)
        }
        tokenizer = asyncio.create_task(asyncio.to_thread(self._load_tokenizer))
        adapters = asyncio.create_task(read_ahead(self.base, paths))
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(self._start_engine())]
        tasks += [tokenizer, adapters]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return tokenizer.result(), adapters.result()

    def _load_tokenizer(self) -> Tokenizer | None:
        """The base model's tokenizer and chat template, or those that the options name."""
        source = self.text.tokenizer
        template = self.text.chat_template
        self._tokenizer_folder = self.base.folder
        if source:
            self._tokenizer_folder = find_folder(source, "tokenizer_config.json")
        tokenizer = load_tokenizer(self._tokenizer_folder)
        if tokenizer is None and (source or template):
            raise ModelError(f"{source or self.settings.model} holds no tokenizer.")
        if tokenizer and template:
            check_syntax(template)
            tokenizer.templates = {"default": template}
        return tokenizer

    async def _start_engine(self) -> None:
        await asyncio.to_thread(self.base.fetch_weights)
        # The registry does not exist yet, so the lambda looks it up only when it is called.
        self.engine = connect(
            self.settings, self.base.folder, lambda digest: self.registry.fetch(digest)
        )
        await self.engine.start()

    def _create_parts(self, tokenizer: Tokenizer | None) -> None:
        """Create the parts that depend on the engine's context length and dtype."""
        base = self.base
        info = self.engine.info
        if tokenizer is None:
            logger.warning("The model has no tokenizer: prompts and answers are token ids only")
        self.prompts = Prompts(info.max_model_len, self.quotas, self.text, base.spec.vision)
        self.grammars = Grammars(self.quotas)
        self.tokenizers = AdapterTokenizers(
            self._tokenizer_folder, tokenizer, base.spec.vocab, base.end_tokens, self.quotas
        )

        def read(source: str) -> Adapter:
            adapter = base.read_adapter(source, info.dtype)
            self.tokenizers.check(adapter.text)
            return adapter

        self.registry = Registry(
            self.engine,
            read,
            partial(base.convert_adapter, dtype=info.dtype),
            self._reserved_names,
            lora_dirs=self._lora_dirs,
            state_dir=self._state_dir,
            name_store=self._name_store,
            keep_versions=self._keep_versions,
        )
        self.adapters = AdapterView(self.registry)

    async def _load_initial_adapters(self, already_read: dict[str, AlreadyRead]) -> None:
        """This empties `already_read`, so that each adapter is freed once the engine has it."""
        with Progress("Loading adapters", len(self._initial_adapters)) as progress:
            for done, (name, given) in enumerate(self._initial_adapters.items()):
                progress.update(done)
                source = already_read.pop(name, None) or _registry_source(given)
                if isinstance(source, AlreadyRead):
                    with naming_errors(name):
                        await asyncio.to_thread(self.tokenizers.check, source.adapter.text)
                await self.registry.preload(name, source, name in self._pinned)


def _registry_source(source: Source) -> str | Callable[[], Adapter]:
    """The source as the registry takes it: a path becomes a string."""
    return source if callable(source) else os.fspath(source)
