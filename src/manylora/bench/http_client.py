"""Measures any OpenAI-compatible server, through streamed completions.

A `Trace` records one request: its adapter, its token counts, and its *deliveries*, which are the
times at which chunks with tokens came.
"""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

import aiohttp
import msgspec

from manylora.bench.load import Trace, drive
from manylora.bench.report import Report, summarize
from manylora.bench.workload import Workload
from manylora.spec.errors import GenerationError
from manylora.spec.sampling import Sampling

_SILENCE_SECONDS = 600  # a request may queue for long on a server that is overloaded


# The fields of a streamed completion that are read.


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class HttpClient:
    """Runs workloads on the server at `url`. Use it in `async with`.

    `model` is the server's name for its base model. Prompts take token ids from below `vocab`.
    """

    def __init__(self, url: str, model: str, vocab: int, api_key: str | None = None) -> None:
        self.vocab = vocab
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1/completions"
        self._model = model
        self._decoder = msgspec.json.Decoder(_Chunk)
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # the default would cap concurrency at 100
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def measure(self, workload: Workload, adapters: Sequence[str]) -> Report:
        """Run the workload. `adapters` names each request's adapter, or is empty for the base."""
        return summarize(workload, await drive(self, workload, adapters))

    async def send(self, prompt: list[int] | str, sampling: Sampling, trace: Trace) -> None:
        """Stream one completion from `trace.adapter`, and record the answer in `trace`.

        `drive` calls it for each request, and counts a `GenerationError` as a failed request.
        """
        body = {
            "model": trace.adapter or self._model,
            "prompt": prompt,
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "ignore_eos": sampling.ignore_eos,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        # Not every server knows these two, so they are sent only where they are needed.
        if sampling.n > 1:
            body["n"] = sampling.n
        if sampling.logprobs is not None:
            body["logprobs"] = sampling.logprobs
        try:
            async with self._session.post(self._url, data=msgspec.json.encode(body)) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    raise GenerationError(f"status {response.status}: {text:.300}")
                usage = await self._read_stream(response, sampling, trace)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            raise GenerationError(f"{self._url}: {type(error).__name__}: {error}") from error
        if isinstance(prompt, list) and 0 < (usage.prompt_tokens or 0) < len(prompt):
            raise GenerationError(
                f"the server cut the prompt from {len(prompt)} tokens to {usage.prompt_tokens}."
            )

    async def _read_stream(
        self, response: aiohttp.ClientResponse, sampling: Sampling, trace: Trace
    ) -> _Usage:
        """Read a reply to its end, fill in the trace, and return the server's token counts."""
        usage = _Usage()
        finish = None
        chunks: list[tuple[float, bool]] = []  # when each came, and whether it had text
        async for event in _events(response.content):
            chunk = self._decoder.decode(event)
            if chunk.error:
                raise GenerationError(f"the stream ended in an error: {chunk.error!s:.300}")
            usage = chunk.usage or usage
            for choice in chunk.choices or ():
                finish = choice.finish_reason or finish
                chunks.append((time.perf_counter(), bool(choice.text)))
        if not chunks and response.content_type != "text/event-stream":
            raise GenerationError(f"the answer is {response.content_type}, not a stream of events.")
        if finish is None:
            raise GenerationError("the stream ended before the answer did.")
        if usage.completion_tokens:
            trace.tokens = usage.completion_tokens
        elif finish == "length" and sampling.max_tokens:
            trace.tokens = sampling.n * sampling.max_tokens
        else:  # the last resort, since a chunk may hold several tokens
            trace.tokens = len(chunks)
        trace.deliveries = _deliveries(chunks, trace.tokens)
        details = usage.prompt_tokens_details or _Details()
        trace.cached_tokens = details.cached_tokens or 0
        return usage


def _deliveries(chunks: list[tuple[float, bool]], tokens: int) -> list[float]:
    """The times of the chunks that brought tokens.

    Some servers open or close a stream with a chunk that has no token, but a real token may have no
    text either. So a chunk without text counts only if there is exactly one chunk for each token,
    or if no chunk has text.
    """
    with_text = [moment for moment, has_text in chunks if has_text]
    if len(chunks) == tokens or not with_text:
        return [moment for moment, _ in chunks[:tokens]]
    return with_text


async def _events(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The data of each server-sent event, without empty ones and the closing `[DONE]`."""
    unfinished_line = b""
    async for data in stream.iter_any():
        *lines, unfinished_line = (unfinished_line + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            event = line.removeprefix(b"data:").strip()
            if event not in (b"", b"[DONE]"):
                yield event
