"""The sequences of one call to `Frontend.stream`, while they run.

A `Choice` builds up one sequence's text from the engine's outputs, and a `Delta` is what it has
gained since it was last read.
"""

import asyncio
from collections.abc import Callable, Container
from typing import Self

from manylora.frontend.choice import Choice
from manylora.frontend.results import Delta, Result
from manylora.spec.errors import (
    AdapterError,
    EngineError,
    GenerationError,
    ManyloraError,
    RequestError,
)
from manylora.spec.messages import Failure, Output

#: The exception for each `Failure.kind`.
_ERRORS: dict[str, type[ManyloraError]] = {
    "request": RequestError,
    "adapter": AdapterError,
    "generation": GenerationError,
    "engine": EngineError,
}


class Generation:
    """Carries the engine's outputs to one reader, who iterates for deltas or awaits `results()`.

    If one sequence fails, all end, and the reader gets the error. Nothing queues up for a slow
    reader: its next delta is just longer.
    """

    def __init__(self, choices: dict[int, Choice], cancel: Callable[[int], None]) -> None:
        """`choices` are by the id of their engine request. `cancel` ends the request with an id."""
        self.choices = list(choices.values())
        #: Called with each output, once its choice has taken it in. The server's metrics use it.
        self.on_output: Callable[[Choice, Output], None] | None = None
        self.failed = False  # whether the engine has failed a sequence; cancelling does not count
        self._unfinished = choices  # by request id
        self._cancel_request = cancel
        self._unread: dict[int, Choice] = {}  # by index: the choices with news, oldest first
        self._started = False
        self._error: ManyloraError | None = None
        self._changed = asyncio.Event()

    @property
    def finished(self) -> int:
        """How many sequences have ended, for `LLM`'s progress bar."""
        return len(self.choices) - len(self._unfinished)

    def receive(self, output: Output) -> None:
        """Take in an output from the engine, and wake the reader."""
        if output.failure is not None:
            self._fail(output.id, output.failure)
            return
        choice = self._unfinished[output.id]
        try:
            choice.add(output)
        except GenerationError as error:  # it must not reach the loop that serves all requests
            self._cancel_request(output.id)
            self._fail(output.id, Failure("generation", str(error)))
            return
        if self.on_output is not None:
            self.on_output(choice, output)
        self._mark_unread(output.id, choice)

    def abort(self, indices: Container[int]) -> None:
        """Finish these choices with the reason "abort", if they still run.

        Unlike after `cancel`, the reader gets their text so far and no error.
        """
        for request_id, choice in list(self._unfinished.items()):
            if choice.index in indices:
                choice.abort()
                self._mark_unread(request_id, choice)

    def cancel(self) -> None:
        """End the sequences that still run. A reader who waits for them gets an error."""
        if self._unfinished:
            self._set_error(GenerationError("the request was cancelled."))
        while self._unfinished:
            request_id, _ = self._unfinished.popitem()
            self._cancel_request(request_id)

    async def started(self) -> None:
        """Wait for the first output, which tells whether the engine takes the request at all."""
        await self._wait_until(lambda: self._started)

    async def finish(self) -> None:
        """Wait until every sequence has finished."""
        await self._wait_until(lambda: not self._unfinished)

    async def results(self) -> list[Result]:
        await self.finish()
        return [choice.result() for choice in self.choices]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        """The news of the choice that has waited longest. An error comes after all earlier text."""
        while not self._unread:
            if self._error:
                raise self._error
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        oldest = next(iter(self._unread))
        return self._unread.pop(oldest).take()

    def _mark_unread(self, request_id: int, choice: Choice) -> None:
        """Tell the reader that a choice has news, and let go of it if it has finished."""
        self._started = True
        self._unread[choice.index] = choice
        if choice.finish_reason:
            del self._unfinished[request_id]
            # The engine goes on after a stop string or an abort, which only this side knows of.
            self._cancel_request(request_id)
        self._changed.set()

    def _fail(self, request_id: int, failure: Failure) -> None:
        choice = self._unfinished.pop(request_id)
        self.failed = True
        where = f"sequence {choice.index}: " if len(self.choices) > 1 else ""
        self._set_error(_ERRORS[failure.kind](where + failure.message))
        # An engine that has ended takes no more commands, and fails the other sequences itself.
        if failure.kind != "engine":
            self.cancel()

    def _set_error(self, error: ManyloraError) -> None:
        """Wake the reader with an error. Only the first one counts."""
        if self._error is None:
            self._error = error
        self._changed.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (self._error or condition()):
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
