"""The ZeroMQ sockets between the *front* (the server's or `LLM`'s process) and an engine process.

| Socket     | Direction       | Carries                                                    |
|------------|-----------------|------------------------------------------------------------|
| `commands` | front to engine | `messages.ToEngine`                                        |
| `adapters` | front to engine | weights, apart so that no command waits behind an adapter  |
| `receipts` | front to engine | how many outputs the front has read; see `flow_control`    |
| `events`   | engine to front | `messages.FromEngine`                                      |

They carry msgpack and raw weights, never pickles. Weights in a *shared buffer*, a file in memory,
are not sent at all. That file's descriptor goes over a Unix socket, which the engine inherits.
"""

import socket
from typing import Any, Literal

import msgspec
import zmq

from manylora.adapters import buffers
from manylora.spec.settings import Settings

BEAT_SECONDS = 0.5  # between an engine's heartbeats
SILENCE_SECONDS = 20  # after which a process, or a step that waits for other ranks, is given up
_SIZE_BYTES = 8


class EngineLaunch(msgspec.Struct):
    """What an engine process is started with. It gets this as JSON in its one argument."""

    settings: Settings
    folder: str  # the model's files
    sockets: str  # the private directory that holds the sockets
    replica: int = 0
    rank: int = 0
    peers: list[int] = []  # for rank 0, the process ids of the other ranks
    descriptors: int = -1  # for rank 0, its end of the socket that carries descriptors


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
    end = context.socket(zmq.PUSH if sends else zmq.PULL)
    end.hwm = 0  # no limit
    end.linger = 0  # closing drops what is unsent
    end.reconnect_ivl = 10  # milliseconds
    address = f"ipc://{directory}/{name}"
    if sends:
        end.connect(address)
    else:
        end.bind(address)
    return end


def send_adapter(adapters: Any, descriptors: socket.socket, frames: list[memoryview]) -> None:
    """Send an adapter's header and weights. Keep `frames` until the engine has answered."""
    header, weights = frames
    descriptor = buffers.shared_descriptor(weights)
    if descriptor is None:
        adapters.send_multipart(frames, copy=False)
        return
    # The descriptor goes first, so that it is there when the engine gets the header.
    socket.send_fds(descriptors, [weights.nbytes.to_bytes(_SIZE_BYTES)], [descriptor])
    adapters.send(header)


def receive_adapter(adapters: Any, descriptors: socket.socket) -> list[memoryview]:
    """The frames that `send_adapter` was given."""
    frames = [frame.buffer for frame in adapters.recv_multipart(copy=False)]
    if len(frames) == 1:
        size, [descriptor], _, _ = socket.recv_fds(descriptors, _SIZE_BYTES, maxfds=1)
        frames.append(buffers.map_shared(descriptor, int.from_bytes(size)))
    return frames
