"""Turns the queries of one call into the engine's requests, one for each sample.

A `Query` is one prompt with its sampling parameters and adapter names. Each `Request` goes to the
engine, and has a `Choice` here that turns the engine's tokens into text. A *visual* is a picture or
a video, and the *answer format* says how the answer marks reasoning and tool calls. A query with
`pooling` is answered with vectors, by the *head* of a classifier or an embedding.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import msgspec

from manylora.adapters.registry.registry import Entry
from manylora.adapters.storage.records import Tenant
from manylora.frontend.choice import Choice
from manylora.frontend.multimodal.media import PlacedVisual
from manylora.frontend.pooling.inputs import PoolingInput
from manylora.frontend.pooling.tasks import BaseHead, find_head
from manylora.frontend.pooling.vectors import PooledChoice
from manylora.frontend.query import Query
from manylora.frontend.selection import select
from manylora.frontend.structured.detection import (
    banned_call_starts,
    detect_answer_format,
    format_end_tokens,
)
from manylora.frontend.structured.grammars import Grammars
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.bad_words import banned_runs
from manylora.frontend.text.prompts import Prompts
from manylora.spec.errors import RequestError
from manylora.spec.messages import Grammar, Image, Request
from manylora.spec.model import ModelSpec
from manylora.spec.options import TextOptions
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings

MAX_GRAMMAR_CHARS = 2**27  # in one call; each prompt may bring the engine another grammar
MAX_COPIED_PIXEL_BYTES = 2**30  # in one call; each sample after the first gets a copy of the images
MAX_COPIED_IDS = 2**21  # in one call
MAX_PROMPT_ROUTES = 2**28  # experts' ids for all prompts' tokens of one call, times n
_TOKENS_PER_PAUSE = 2**16  # checking so many prompt tokens takes a few milliseconds

#: By name, the version of each adapter that a call uses, with its tokenizer.
HeldAdapters = Mapping[str, tuple[Entry, TokenizerInfo]]


class Submission:
    """Collects what one call will send to the engine, so that all of it starts or none."""

    def __init__(
        self,
        model: ModelSpec,
        prompts: Prompts,
        grammars: Grammars,
        text: TextOptions,
        settings: Settings,
        base_tokenizer: TokenizerInfo,
        base_head: BaseHead,
        adapters: HeldAdapters,
        tenant: Tenant | None,
        request_ids: Iterator[int],
        stack: ExitStack,
    ) -> None:
        """The memory for images stays reserved until `stack` closes."""
        self.requests: list[Request] = []
        self.choices: dict[int, Choice] = {}  # by request id
        self._model = model
        self._prompts = prompts
        self._grammars = grammars
        self._text = text
        self._settings = settings
        self._base_tokenizer = base_tokenizer
        self._base_head = base_head
        self._adapters = adapters
        self._tenant = tenant
        self._request_ids = request_ids
        self._stack = stack
        self._grammar_chars = 0
        self._copied_pixel_bytes = 0
        self._has_reserved_images = False
        self._tokens_since_pause = 0
        self._engine_samplings: dict[int, Sampling] = {}  # by the `id()` of a query's
        self._banned: dict[tuple[int, int], tuple[tuple[int, ...], ...]] = {}
        self._listed_ids = 0
        self._prompt_routes = 0

    async def add(self, query: Query) -> None:
        """Tokenize and check a query, and add a request and a choice for each of its samples."""
        selection = select(query.adapter, self._adapters, self._base_tokenizer)
        tokenizer_info = selection.tokenizer_info
        tokenizer = tokenizer_info.tokenizer
        head = find_head(query, selection.task_head, self._base_head)
        pooling = None
        if head is None:
            prompt, visuals = await self._prompts.encode(query, tokenizer_info)
        else:
            pooling_input = PoolingInput(query, head, self._prompts, tokenizer_info)
            prompt, visuals, pooling = await pooling_input.encode()
        # An activated LoRA applies only from where its invocation tokens are in the prompt.
        selection = selection.invoked_by(prompt, self._model.vocab)
        answer_format = detect_answer_format(query, prompt, tokenizer, self._text)
        grammar = await self._grammars.find(query, tokenizer_info, answer_format)
        self._count_grammar(grammar)
        if grammar and query.sampling.allowed_token_ids:  # the two could leave no token at all
            raise RequestError(
                "allowed_token_ids does not go with a constraint or an enforced tool call.",
                "allowed_token_ids",
            )
        banned = await self._banned_runs(query.sampling, tokenizer_info)
        self._count_listed_ids(query.sampling, banned)
        banned += banned_call_starts(answer_format, tokenizer, tokenizer_info.vocab)
        images = await self._decode_images(visuals, query.sampling.n)
        positions = b""
        if visuals and self._model.rope.axes:  # M-RoPE: images have positions in three axes
            positions = self._prompts.media.positions(visuals, len(prompt))

        route_shape = self._route_shape(query.sampling, prompt)
        sampling = self._engine_sampling(query.sampling)
        ends = set(sampling.stop_token_ids)
        if grammar or not sampling.ignore_eos:  # a grammar that is complete allows nothing else
            ends.update(tokenizer_info.end_tokens)
            format_ends = format_end_tokens(answer_format, tokenizer)
            ends.update(token for token in format_ends if token < tokenizer_info.vocab)
        end_tokens = tuple(ends)
        digest = selection.digest
        tenant = self._tenant
        # Only requests with the same salt share cached prefixes, and the earlier answers that
        # speculative decoding guesses from. So the tenant's id in it keeps tenants apart.
        salt = f"{tenant.uid}:{query.joint_salt or ''}" if tenant else query.joint_salt
        for sample in range(sampling.n):
            request = Request(
                id=next(self._request_ids),
                prompt=prompt,
                sampling=sampling,
                adapters=selection.adapters,
                adapters_from=selection.start,
                sample=sample,
                end_tokens=end_tokens,
                banned=banned,
                salt=salt,
                priority=query.priority,
                tenant=tenant.uid if tenant else "",
                tenant_weight=tenant.weight if tenant else 1.0,
                grammar=grammar,
                images=images,
                positions=positions,
                pooling=pooling,
            )
            index = len(self.requests)
            if head is None:
                choice = Choice(index, query, prompt, tokenizer, digest, answer_format, route_shape)
            else:
                choice = PooledChoice(index, query, prompt, digest, head, self._model.hidden)
            self.choices[request.id] = choice
            self.requests.append(request)

        # With token ids as prompts, nothing above has to wait, so other requests would get no turn.
        self._tokens_since_pause += len(prompt)
        if self._tokens_since_pause >= _TOKENS_PER_PAUSE:
            self._tokens_since_pause = 0
            await asyncio.sleep(0)

    async def _banned_runs(
        self, sampling: Sampling, tokenizer_info: TokenizerInfo
    ) -> tuple[tuple[int, ...], ...]:
        """The tokens of `bad_words`. They are made once for all prompts that have the same."""
        if not sampling.bad_words:
            return ()
        key = id(sampling), id(tokenizer_info)
        if key not in self._banned:
            runs = await asyncio.to_thread(
                banned_runs, sampling.bad_words, tokenizer_info.tokenizer
            )
            # A tokenizer may have more tokens than the model, which never samples those.
            self._banned[key] = tuple(run for run in runs if max(run) < tokenizer_info.vocab)
        return self._banned[key]

    def _count_grammar(self, grammar: Grammar | None) -> None:
        if grammar is not None:
            self._grammar_chars += len(grammar.text)
        if self._grammar_chars > MAX_GRAMMAR_CHARS:
            raise RequestError(
                f"the constraints of all prompts have over {MAX_GRAMMAR_CHARS} characters; "
                "ask for fewer at once."
            )

    def _route_shape(self, sampling: Sampling, prompt: list[int]) -> tuple[int, int] | None:
        """Return (layers, experts per token) if the query asks for its routed experts.

        Refuse it if the engine does not record them, or if the call's prompts would have too many.
        """
        if not sampling.return_routed_experts:
            return None
        param = "return_routed_experts"
        if not self._settings.return_routed_experts or self._model.experts is None:
            raise RequestError(f"{param} needs an engine with --return-routed-experts.", param)
        tokens = len(prompt) - sampling.routed_experts_prompt_start
        if tokens < 0:
            param = "routed_experts_prompt_start"
            raise RequestError(f"{param} is beyond the prompt's {len(prompt)} tokens.", param)
        layers = len(self._model.layers)
        self._prompt_routes += sampling.n * tokens * layers * self._model.experts.per_token
        if self._prompt_routes > MAX_PROMPT_ROUTES:
            raise RequestError(
                f"the prompts' routed experts are over {MAX_PROMPT_ROUTES} ids. Lower n, or set "
                "routed_experts_prompt_start.",
                param,
            )
        return layers, self._model.experts.per_token

    def _count_listed_ids(self, sampling: Sampling, banned: tuple[tuple[int, ...], ...]) -> None:
        """Each sequence brings the engine its own copy of these ids."""
        self._listed_ids += sampling.n * (len(sampling.allowed_token_ids) + sum(map(len, banned)))
        if self._listed_ids > MAX_COPIED_IDS:
            raise RequestError(
                f"allowed_token_ids and bad_words have over {MAX_COPIED_IDS} tokens for all "
                "sequences together; ask for fewer at once."
            )

    async def _decode_images(self, visuals: list[PlacedVisual], samples: int) -> tuple[Image, ...]:
        """Reserve memory for the pixels of all of a prompt's samples, and decode them."""
        size = sum(visual.bytes for visual in visuals)
        self._copied_pixel_bytes += size * (samples - 1)
        if self._copied_pixel_bytes > MAX_COPIED_PIXEL_BYTES:
            raise RequestError("n is too high for images this large; lower it.", "n")
        if size:
            # Calls that waited for more memory while they hold some could wait for each other.
            may_wait = not self._has_reserved_images
            release = await self._prompts.media.hold(size * samples, waits=may_wait)
            self._stack.callback(release)
            self._has_reserved_images = True
        return await self._prompts.media.decode(visuals)

    def _engine_sampling(self, sampling: Sampling) -> Sampling:
        """`sampling` without its stop strings, bad words and constraint, which can be long.

        The engine has no use for them: this side looks for stops, and sends tokens and a grammar.
        The default `logprobs_mode` is filled in.
        """
        # Making a `Sampling` checks every token id in it, so prompts that share one share the copy.
        if id(sampling) not in self._engine_samplings:
            changes: dict[str, object] = {}
            if sampling.stop or sampling.bad_words:
                changes |= {"stop": (), "bad_words": ()}
            if sampling.constraint:
                changes[sampling.constraint] = None
            if sampling.logprobs is not None and sampling.logprobs_mode is None:
                changes["logprobs_mode"] = self._settings.logprobs_mode
            changed = msgspec.structs.replace(sampling, **changes) if changes else sampling
            self._engine_samplings[id(sampling)] = changed
        return self._engine_samplings[id(sampling)]
