"""The sequences of one call, while they run."""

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
from manylora.spec.messages import Output

_ERRORS: dict[str, type[ManyloraError]] = {
    "request": RequestError,
    "adapter": AdapterError,
    "generation": GenerationError,
    "engine": EngineError,
}


class Generation:
    """Iterate for deltas, or await `results()`. If one sequence fails, all end and those raise.

    Nothing queues up for a slow reader: its next delta is just longer.
    """

    def __init__(self, choices: dict[int, Choice], cancel: Callable[[int], None]) -> None:
        """`choices` are by their request's id, which is what `cancel` takes."""
        self.choices = list(choices.values())
        #: Hears of each output once its choice has taken it in.
        self.watch: Callable[[Choice, Output], None] | None = None
        self.failed = False
        self._running = choices
        self._cancel = cancel
        self._unread: dict[int, Choice] = {}
        self._started = False
        self._error: ManyloraError | None = None
        self._news = asyncio.Event()

    @property
    def finished(self) -> int:
        return len(self.choices) - len(self._running)

    def receive(self, output: Output) -> None:
        choice = self._running[output.id]
        if failure := output.failure:
            del self._running[output.id]
            self.failed = True
            where = f"sequence {choice.index}: " if len(self.choices) > 1 else ""
            self._error = self._error or _ERRORS[failure.kind](where + failure.message)
            if failure.kind != "engine":  # then the others are about to hear the same
                self.cancel()
        else:
            choice.add(output)
            if self.watch:
                self.watch(choice, output)
            self._publish(output.id, choice)
        self._news.set()

    def abort(self, indices: Container[int]) -> None:
        """Finish these choices with the reason "abort", if they still run."""
        for request_id, choice in [*self._running.items()]:
            if choice.index in indices:
                choice.abort()
                self._publish(request_id, choice)
                self._news.set()

    def cancel(self) -> None:
        """End the sequences that still run."""
        if self._running:
            self._error = self._error or GenerationError("the request was cancelled.")
            self._news.set()
        while self._running:
            self._cancel(self._running.popitem()[0])

    async def started(self) -> None:
        """Wait for the first output, which tells whether the engine takes the request at all."""
        await self._until(lambda: self._started)

    async def finish(self) -> None:
        await self._until(lambda: not self._running)

    async def results(self) -> list[Result]:
        await self.finish()
        return [choice.result() for choice in self.choices]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while not self._unread:
            if self._error:
                raise self._error
            if not self._running:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        return self._unread.pop(next(iter(self._unread))).take()

    def _publish(self, request_id: int, choice: Choice) -> None:
        self._started = True
        self._unread[choice.index] = choice
        if choice.finish_reason:
            del self._running[request_id]
            self._cancel(request_id)  # in case that the engine does not know it

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._error or condition()):
            self._news.clear()
            await self._news.wait()
        if self._error:
            raise self._error
