"""The ZeroMQ sockets between the *front* (the server's or `LLM`'s process) and an engine process.

| Socket     | Direction       | Carries                                                    |
|------------|-----------------|------------------------------------------------------------|
| `commands` | front to engine | `messages.ToEngine`                                        |
| `adapters` | front to engine | weights, apart so that no command waits behind an adapter  |
| `receipts` | front to engine | how many outputs the front has read; see `flow_control`    |
| `events`   | engine to front | `messages.FromEngine`                                      |

They carry msgpack and raw weights, never pickles.
"""

from typing import Any, Literal

import msgspec
import zmq

from manylora.spec.settings import Settings

BEAT_SECONDS = 0.5  # between an engine's heartbeats
SILENCE_SECONDS = 20  # after which a process, or a step that waits for other ranks, is given up


class EngineLaunch(msgspec.Struct):
    """What an engine process is started with. It gets this as JSON in its one argument."""

    settings: Settings
    folder: str  # the model's files
    sockets: str  # the private directory that holds the sockets
    replica: int = 0
    rank: int = 0
    peers: list[int] = []  # for rank 0, the process ids of the other ranks


def open_socket(
    context: zmq.Context[Any],
    directory: str,
    name: Literal["commands", "adapters", "receipts", "events"],
    front: bool,
) -> Any:
    """Open one end of a socket: the front's if `front`, and else the engine's.

    Sending never blocks: queues have no limit, and since the receiver binds and the sender
    connects, a sender can queue messages before the receiver exists.
    """
    front_sends = name != "events"
    sends = front == front_sends
    socket = context.socket(zmq.PUSH if sends else zmq.PULL)
    socket.hwm = 0  # no limit
    socket.linger = 0  # closing drops what is unsent
    socket.reconnect_ivl = 10  # milliseconds
    address = f"ipc://{directory}/{name}"
    if sends:
        socket.connect(address)
    else:
        socket.bind(address)
    return socket
