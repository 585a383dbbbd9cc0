"""Answers a JSONL file for `manylora generate`.

Its lines are either bare bodies of completions and chats, or those of one of OpenAI's batch files.
The replies have the same form as the requests.
"""

import asyncio
import codecs
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import BinaryIO, NoReturn

from manylora.frontend.frontend import Frontend
from manylora.frontend.progress import Progress
from manylora.server.api.openai.batch_files import BatchFile, error_line, is_envelope, reply_line
from manylora.server.api.openai.reply import Json, answer
from manylora.server.api.openai.request import read_call
from manylora.server.api.openai.schema import ChatBody, CompletionBody, OpenAIBody
from manylora.server.api.responses.reply import ResponseReply
from manylora.server.api.responses.request import read_responses_call
from manylora.server.bodies import read_object
from manylora.server.errors import error_info, openai_error
from manylora.server.large_json.json_stream import encode_in_pieces
from manylora.server.serving import check_prompt_logprobs, check_queries
from manylora.spec.errors import EngineError, ManyloraError, RequestError
from manylora.spec.options import Quotas, ServerOptions

logger = logging.getLogger("manylora")
Line = tuple[int, bytes]  # its number, from 1, and its content
#: How many full batches of lines are started ahead. Replies are written in order, so later ones
#: wait behind one long answer, and the engine needs this much other work meanwhile.
_BATCHES_AHEAD = 16


def split_lines(data: bytes) -> list[Line]:
    """The lines that are not blank. Windows PowerShell's `>` writes UTF-16, so take that too."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            data = data.decode("utf-16").encode()
        except UnicodeDecodeError as error:
            raise RequestError(f"the input is broken UTF-16 at byte {error.start}.") from None
    lines = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
    return [(number, line) for number, line in lines if line.strip()]


async def answer_lines(lines: list[Line], frontend: Frontend, output: BinaryIO) -> int:
    """Write one reply for each line, in order. Return how many of them are errors."""
    batch = BatchFile(_ANSWER_BY_URL) if _is_batch_file(lines, frontend.quotas) else None
    # Taking a task from this generator is what starts its line.
    unstarted = (asyncio.create_task(_answer_line(*line, batch, frontend)) for line in lines)
    running = deque(islice(unstarted, _BATCHES_AHEAD * frontend.engine.info.max_num_seqs))
    failed = 0
    try:
        with Progress("Requests", len(lines)) as progress:
            for written, (number, _) in enumerate(lines):
                while not running[0].done():
                    if not output.isatty():  # on a terminal, a bar would cut into the replies
                        progress.update(written + sum(task.done() for task in running))
                    await asyncio.wait([running[0]], timeout=1)
                reply = running.popleft().result()
                running.extend(islice(unstarted, 1))
                if reply.get("error"):
                    failed += 1
                    logger.warning("Line %d: %r", number, reply["error"]["message"])
                output.write(b"".join(encode_in_pieces(reply)) + b"\n")
                output.flush()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    logger.info("Answered %d of %d requests", len(lines) - failed, len(lines))
    return failed


def _is_batch_file(lines: list[Line], quotas: Quotas) -> bool:
    """The first line that is a JSON object decides, so that a broken one gets the others' form."""
    for _, line in lines:
        with suppress(RequestError):
            return is_envelope(read_object(line, quotas))
    return False


async def _answer_line(
    number: int, line: bytes, batch: BatchFile | None, frontend: Frontend
) -> Json:
    """The reply to one line, or its error with the line's number. A dead engine ends the run."""
    fields: Json = {}
    try:
        fields = read_object(line, frontend.quotas)
        if batch is not None:
            url, body = batch.open(fields, number)
            return reply_line(fields["custom_id"], await _ANSWER_BY_URL[url](body, frontend))
        if ("messages" in fields) == ("prompt" in fields):
            raise RequestError("a request has either prompt or messages.")
        kind = ChatBody if "messages" in fields else CompletionBody
        return await _complete(kind, fields, frontend)
    except EngineError:
        raise
    except ManyloraError as error:
        info = error_info(error)
        _, body = openai_error(info)
        if batch is not None:
            return error_line(fields.get("custom_id"), info, body, number)
        return body | {"line": number}


async def _complete(kind: type[OpenAIBody], fields: Json, frontend: Frontend) -> Json:
    call = read_call(fields, kind, frontend, ServerOptions())
    async with frontend.stream(check_queries(call.queries, frontend.quotas)) as generation:
        check_prompt_logprobs(generation)
        reply = await answer(call, generation, frontend)
        return await reply.whole()


async def _respond(fields: Json, frontend: Frontend) -> Json:
    """Answer a body of the Responses API. Without a server, no response is stored."""

    def refuse_stored(response_id: str) -> NoReturn:
        raise RequestError(
            "a file cannot refer to a stored response; give the whole conversation.", "input"
        )

    call = read_responses_call(fields, refuse_stored, frontend, ServerOptions())
    async with frontend.stream(check_queries(call.queries, frontend.quotas)) as generation:
        return await ResponseReply(call, generation, frontend).whole()


#: The routes that a batch file can name.
_ANSWER_BY_URL: dict[str, Callable[[Json, Frontend], Awaitable[Json]]] = {
    "/v1/chat/completions": partial(_complete, ChatBody),
    "/v1/completions": partial(_complete, CompletionBody),
    "/v1/responses": _respond,
}
