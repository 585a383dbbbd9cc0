"""`LLM`: the engine as a Python object, with blocking calls.

Each call turns its arguments into `Query` objects, one for each prompt, and runs them on the
asynchronous `Frontend` in a background thread. A *mix* is several adapters applied at once, each
with a weight. A *digest* is the hash of an adapter's content.
"""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

import msgspec

from manylora.frontend.choice import Choice
from manylora.frontend.frontend import Frontend, Location
from manylora.frontend.generation import Generation
from manylora.frontend.library.arguments import AdapterChoice, as_list, make_queries
from manylora.frontend.library.background import Background
from manylora.frontend.library.pooling import classification, embedding, pooling_queries
from manylora.frontend.library.trainer_weights import from_trainer
from manylora.frontend.pooling.vectors import PooledChoice, finished_choices
from manylora.frontend.progress import Progress
from manylora.frontend.query import Chat, PoolingOptions, Query
from manylora.frontend.results import Classification, Delta, Embedding, Result
from manylora.frontend.structured.formats import check_format_names
from manylora.spec.errors import AdapterError, ModelError, RequestError
from manylora.spec.options import TextOptions, read_chat_template
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings, parse_size

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Input = Prompt | Conversation  # of `embed` and `classify`
Tools = Sequence[Mapping[str, Any]]  # in OpenAI's form


class LLM:
    """A base model and its adapters, in an engine process of their own.

    Any thread may call it, and calls that overlap share batches. The process ends, and frees its
    device, on `close()`, when the object is collected, or when Python exits.
    """

    def __init__(
        self,
        model: Location,
        adapters: Mapping[str, Location] | None = None,
        *,
        lora_dir: Location | Sequence[Location] | None = None,
        state_dir: Location | None = None,
        device: str = "auto",
        dtype: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        pool_size: int | str | None = None,
        host_cache: int | str | None = None,
        load_format: str = "auto",
        model_impl: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        tp: int = 1,
        dp: int = 1,
        enable_expert_parallel: bool = False,
        enable_dp_attention: bool = False,
        memory_fraction: float | None = None,
        pool_tokens: int | None = None,
        prefix_caching: bool = True,
        host_prefixes: bool = False,
        graphs: bool = True,
        speculation: str = "auto",
        seed: int | None = None,
        logprobs_mode: str = "raw_logprobs",
        return_routed_experts: bool = False,
        deterministic: bool = False,
        tokenizer: Location | None = None,
        chat_template: Location | None = None,
        tool_format: str = "auto",
        reasoning: str = "auto",
        truncate_prompts: bool = False,
        image_hosts: Sequence[str] = (),
    ) -> None:
        """Start the engine and load `adapters`. The keywords are the flags of `manylora serve`."""
        settings = Settings(
            model=os.fspath(model),
            device=str(device),
            dtype=str(dtype).removeprefix("torch."),
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            pool_size=None if pool_size is None else parse_size(pool_size),
            host_cache=None if host_cache is None else parse_size(host_cache),
            load_format=load_format,
            model_impl=model_impl,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            tp=tp,
            dp=dp,
            enable_expert_parallel=enable_expert_parallel,
            enable_dp_attention=enable_dp_attention,
            memory_fraction=memory_fraction,
            pool_tokens=pool_tokens,
            prefix_caching=prefix_caching,
            host_prefixes=host_prefixes,
            graphs=graphs,
            speculation=speculation,
            seed=seed,
            logprobs_mode=logprobs_mode,
            return_routed_experts=return_routed_experts,
            deterministic=deterministic,
        )
        text = _text_options(
            tokenizer=tokenizer and os.fspath(tokenizer),
            chat_template=chat_template and read_chat_template(os.fspath(chat_template)),
            tool_format=tool_format,
            reasoning=reasoning,
            truncate_prompts=truncate_prompts,
            image_hosts=image_hosts,
        )
        lora_dirs = [lora_dir] if isinstance(lora_dir, str | os.PathLike) else list(lora_dir or ())
        self._frontend = Frontend(
            settings, _sources(adapters), lora_dirs=lora_dirs, state_dir=state_dir, text=text
        )
        self._background = Background(self._frontend)
        weakref.finalize(self, self._background.close)
        try:
            with Progress("Loading the model") as progress:
                self._background.run(self._frontend.start(), progress.update)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the engine. Calls that still run, and later ones, raise `EngineError`."""
        self._background.close()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        adapter: AdapterChoice | Sequence[AdapterChoice] = None,
        cache_salt: str | None = None,
    ) -> list[Result]:
        """Continue one prompt or many, each a text or a list of token ids.

        `sampling` and `adapter` are one for all prompts or one for each. The result is always a
        flat list: each prompt's `n` results, in the order of the prompts.
        """
        given = as_list(prompts, "prompts")
        if isinstance(given, str) or (given and isinstance(given[0], int)):
            given = [given]  # it is one prompt
        prompt_list = [as_list(prompt, "a prompt") for prompt in given]
        return self._complete(make_queries(prompt_list, sampling, adapter, cache_salt))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling: Sampling | Sequence[Sampling] | None = None,
        *,
        adapter: AdapterChoice | Sequence[AdapterChoice] = None,
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
    ) -> list[Result]:
        """Answer one conversation or many, each a list of messages. The rest is as `generate`."""
        if not isinstance(conversations, list | tuple):
            raise RequestError('a conversation is a list like [{"role": "user", "content": "Hi"}].')
        given: Sequence[Any] = conversations
        if given and isinstance(given[0], Mapping):
            given = [given]  # it is one conversation
        chats = [_chat(messages, chat_template_kwargs, tools) for messages in given]
        return self._complete(make_queries(chats, sampling, adapter, cache_salt))

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling: Sampling | None = None,
        *,
        adapter: AdapterChoice = None,
        cache_salt: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
    ) -> Iterator[Delta]:
        """Yield the answer to one prompt or conversation as it grows. Leaving cancels it."""
        self._check_awake()
        given: Any = as_list(prompt, "the prompt")
        if given and isinstance(given[0], Mapping):
            given = _chat(given, chat_template_kwargs, tools)
        elif chat_template_kwargs or tools:
            name = "tools" if tools else "chat_template_kwargs"
            raise RequestError(f"{name} needs a conversation, not a plain prompt.")
        stream = self._frontend.stream(make_queries([given], sampling, adapter, cache_salt))
        stack = AsyncExitStack()
        try:
            generation = self._background.run(stack.enter_async_context(stream))
            while True:
                delta = self._background.run(_next_delta(generation))
                if delta is None:
                    return
                yield delta
        finally:
            self._background.spawn(stack.aclose())

    def embed(
        self,
        inputs: Input | Sequence[Input],
        *,
        adapter: AdapterChoice | Sequence[AdapterChoice] = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
    ) -> list[Embedding]:
        """Embed one input or many, each a text, a list of token ids or a conversation.

        `prompt_name` is one of a sentence-transformers folder's prompts, and such a folder also
        gives `normalize` its default. `dimensions` keeps so many of the first values.
        """
        options = PoolingOptions("embed", prompt_name, dimensions, normalize)
        queries = pooling_queries(inputs, options, adapter, truncate_prompt_tokens, cache_salt)
        return [embedding(choice) for choice in self._pool(queries, "Embedding")]

    def classify(
        self,
        inputs: Input | Sequence[Input | tuple[str, str]],
        *,
        adapter: str | Sequence[str],
        use_activation: bool = True,
        truncate_prompt_tokens: int | None = None,
        cache_salt: str | None = None,
    ) -> list[Classification]:
        """Classify one input or many, as `embed` takes them. A list may also hold pairs of texts.

        Without `use_activation`, the results hold logits, which is what a reward model gives.
        """
        # The task accepts both kinds of classifier: of a whole text, and of each token.
        options = PoolingOptions("any_classify", use_activation=use_activation)
        queries = pooling_queries(inputs, options, adapter, truncate_prompt_tokens, cache_salt)
        return [classification(choice) for choice in self._pool(queries, "Classifying")]

    def load_adapter(
        self, name: str, source: Any, *, config: Any = None, pinned: bool = False
    ) -> str:
        """Add an adapter or replace the one of this name, and return its digest.

        `source` is a folder, a hub id, a `PeftModel`, or tensors named as PEFT saves them, which
        need `config`: a `LoraConfig` or its dict. Running calls keep their version. A `pinned`
        adapter stays on the device.
        """
        self._frontend.check_health()
        _check_name(name)
        if not isinstance(source, str | os.PathLike):
            source = from_trainer(source, config, self._frontend.base.spec.vocab)
        elif config is not None:
            raise AdapterError("a folder or a hub id brings its own config; leave config out.")
        load = self._frontend.load(name, source, replace=True, pinned=pinned)
        return self._background.run(load).digest

    def unload_adapter(self, name: str) -> None:
        """Remove an adapter. Running calls finish on it."""
        _check_name(name)
        self._background.run(self._frontend.unload(name))

    def sleep(self, level: int = 1) -> None:
        """Give up the device's memory until `wake_up`. Calls already under way stand still.

        Level 1 keeps the base weights in host memory. Level 2 reads the checkpoint again. New calls
        to generate, embed or classify raise `RequestError` until the model is awake.
        """
        if level not in (1, 2):
            raise RequestError(f"level is {level!r}; it must be 1 or 2.", "level")
        self._background.run(self._frontend.engine.sleep(level))

    def wake_up(self) -> None:
        """Take the memory back. If it is in use, this raises `WakeError` and can be repeated."""
        self._background.run(self._frontend.engine.wake())

    @property
    def is_sleeping(self) -> bool:
        return self._frontend.engine.is_asleep

    def _check_awake(self) -> None:
        """Refuse a call during sleep: in a program with one thread, it would wait for ever."""
        if self.is_sleeping:
            raise RequestError("the model is asleep. Call wake_up() first.")

    def _complete(self, queries: list[Query]) -> list[Result]:
        return [choice.result() for choice in self._run(queries, "Generating")]

    def _pool(self, queries: list[Query], activity: str) -> list[PooledChoice]:
        return finished_choices(self._run(queries, activity))

    def _run(self, queries: list[Query], activity: str) -> list[Choice]:
        """Run the queries to their end, with a progress bar if there are several sequences."""
        self._check_awake()
        started: list[Generation] = []  # the one generation, once the other thread has begun it

        async def complete() -> list[Choice]:
            async with self._frontend.stream(queries) as generation:
                started.append(generation)
                await generation.finish()
                return generation.choices

        def tick() -> None:
            if total > 1:
                progress.update(started[0].finished if started else 0)

        total = sum(query.sampling.n for query in queries)
        with Progress(activity, total) as progress:
            return self._background.run(complete(), tick)


async def _next_delta(generation: Generation) -> Delta | None:
    """The next delta, with its logprobs in a plain list, or None after the last."""
    delta = await anext(generation, None)
    if delta is None or delta.logprobs is None:
        return delta
    return msgspec.structs.replace(delta, logprobs=list(delta.logprobs))


def _text_options(**fields: Any) -> TextOptions:
    try:
        options = msgspec.convert(fields, TextOptions)
    except msgspec.ValidationError as error:
        raise ModelError(f"a keyword of LLM is wrong: {error}") from error
    check_format_names(options)
    return options


def _chat(messages: Conversation, variables: Mapping[str, Any] | None, tools: Tools | None) -> Chat:
    if not isinstance(tools, list | tuple | None):
        raise RequestError(f"tools must be a list, not {type(tools).__name__}.", "tools")
    return Chat(messages, variables=variables or {}, tools=tools or ())


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise RequestError(f"an adapter's name must be a string, not {type(name).__name__}.")


def _sources(adapters: Mapping[str, Location] | None) -> Mapping[str, Location]:
    """Check the `adapters` argument of `LLM`."""
    if not isinstance(adapters, Mapping | None):
        raise RequestError('adapters is a dict like {"sql": "path/to/sql"}.', "adapters")
    for name, source in (adapters or {}).items():
        _check_name(name)
        if not isinstance(source, str | os.PathLike):
            raise RequestError(
                f"adapters[{name!r}] must be a folder or a hub id, not {type(source).__name__}. "
                "Give weights in memory to load_adapter.",
                "adapters",
            )
    return adapters or {}
