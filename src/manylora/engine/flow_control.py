"""Keeps an engine from running far ahead of a front that is short of CPU.

The *backlog* is the outputs that the engine has sent and the front has not yet taken in. A new
request's first token waits behind all of it, so it must stay short. The front sends a *receipt* now
and then, and the engine waits for one when the backlog is over its limit.

The *front* is the process of the HTTP server or of `LLM`, which sends the engine its requests. An
*output* is what one step gave one request, usually a token.
"""

from typing import Any

import msgspec

_MIN_LIMIT = 8192  # outputs; so that a brief pause of the front does not idle the device
_LIMIT_IN_STEPS = 16  # so that even the largest batch can have several steps' tokens in one chunk
_OUTPUTS_PER_RECEIPT = 1024  # below _MIN_LIMIT, or the engine could wait for one that is not due


def backlog_limit(outputs_per_step: int) -> int:
    """The longest backlog with which the engine takes another step."""
    return max(_MIN_LIMIT, _LIMIT_IN_STEPS * outputs_per_step)


class ReceiptSender:
    """The front's side."""

    def __init__(self, socket: Any) -> None:
        self._socket = socket
        self._unconfirmed = 0

    def confirm(self, outputs: int) -> None:
        """The front has taken in this many more outputs."""
        self._unconfirmed += outputs
        if self._unconfirmed >= _OUTPUTS_PER_RECEIPT:
            self._socket.send(msgspec.msgpack.encode(self._unconfirmed))
            self._unconfirmed = 0


class OutputBacklog:
    """The engine's side."""

    def __init__(self, socket: Any) -> None:
        self._socket = socket
        self._outputs = 0  # receipts are read only when needed, so the true backlog may be shorter

    def add_and_wait(self, outputs: int) -> None:
        """Count a step's outputs as sent, and block while the front is too far behind."""
        self._outputs += outputs
        while self._outputs > backlog_limit(outputs):
            self._outputs -= msgspec.msgpack.decode(self._socket.recv(), type=int)
