"""The sockets between the front and an engine. They carry msgpack and raw weights, never pickles.

Adapters have a socket of their own, so that no request waits behind one.
"""

from typing import Any, Literal

import msgspec
import zmq

from manylora.spec.settings import Settings

BEAT_SECONDS = 0.5
SILENCE_SECONDS = 20  # after which a process, or a step that waits for other ranks, is given up


class Launch(msgspec.Struct):
    """The engine process's one argument."""

    settings: Settings
    folder: str  # the model's files
    sockets: str  # a private directory
    replica: int = 0
    rank: int = 0
    peers: list[int] = []  # for rank 0, the process ids of the others


def open_socket(
    context: zmq.Context[Any],
    directory: str,
    name: Literal["commands", "adapters", "events"],
    front: bool,
) -> Any:
    """The receiver binds and the sender connects, so that sending never blocks."""
    sends = front != (name == "events")
    socket = context.socket(zmq.PUSH if sends else zmq.PULL)
    socket.hwm, socket.linger, socket.reconnect_ivl = 0, 0, 10
    (socket.connect if sends else socket.bind)(f"ipc://{directory}/{name}")
    return socket
