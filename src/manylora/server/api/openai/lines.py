"""Answers a JSONL file of completions and chat bodies, for `manylora generate`."""

import asyncio
import codecs
import logging
from collections import deque
from itertools import islice
from typing import BinaryIO

from manylora.frontend.frontend import Frontend
from manylora.frontend.progress import Progress
from manylora.server.api.openai.reply import Json, answer
from manylora.server.api.openai.request import read_call
from manylora.server.api.openai.schema import ChatBody, CompletionBody
from manylora.server.bodies import read_object
from manylora.server.errors import error_info, openai_error
from manylora.server.large_json.json_stream import encode_in_pieces
from manylora.server.serving import check_prompt_logprobs, check_queries
from manylora.spec.errors import EngineError, ManyloraError, RequestError
from manylora.spec.options import ServerOptions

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
    # Taking a task from this generator is what starts its line.
    unstarted = (asyncio.create_task(_answer_line(*line, frontend)) for line in lines)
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
                if "error" in reply:
                    failed += 1
                    logger.warning("Line %d: %r", number, reply["message"])
                output.write(b"".join(encode_in_pieces(reply)) + b"\n")
                output.flush()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    logger.info("Answered %d of %d requests", len(lines) - failed, len(lines))
    return failed


async def _answer_line(number: int, line: bytes, frontend: Frontend) -> Json:
    """The reply to one line, or its error with the line's number. A dead engine ends the run."""
    try:
        fields = read_object(line, frontend.quotas)
        if ("messages" in fields) == ("prompt" in fields):
            raise RequestError("a request has either prompt or messages.")
        kind = ChatBody if "messages" in fields else CompletionBody
        call = read_call(fields, kind, frontend, ServerOptions())
        async with frontend.stream(check_queries(call.queries, frontend.quotas)) as generation:
            check_prompt_logprobs(generation)
            reply = await answer(call, generation, frontend)
            return await reply.whole()
    except EngineError:
        raise
    except ManyloraError as error:
        _, body = openai_error(error_info(error))
        return body | {"line": number}
