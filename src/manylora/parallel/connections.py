"""Socket connections from rank 0 to each other rank of an engine, its *followers*.

They carry all that is not a collective on tensors: step plans, adapters and heartbeats. Each
connection has one *purpose*, which rank 0 names when it connects. The ranks find each other's
addresses in a torch.distributed store.
"""

import hmac
import os
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal

import msgspec
import torch.distributed as dist

from manylora.parallel.group import START_TIMEOUT
from manylora.spec.model.shards import Shard

Purpose = Literal["heartbeat", "plans", "adapter"]
Handlers = Mapping[str, Callable[[Connection], None]]  # by purpose

_HANDSHAKE_SECONDS = 10
_MAX_HANDSHAKE_BYTES = 128


class _FollowerAddress(msgspec.Struct):
    address: str | tuple[str, int]  # a Unix socket's path, or a host and a port
    token: str  # rank 0 sends it first, so that a stray connection can be dropped


class RankConnections:
    """A follower calls `listen` once, and rank 0 calls `connect` for each purpose."""

    def __init__(self, shard: Shard, folder: str | None) -> None:
        """Meet the other ranks in a private `folder`, or without one where torchrun says."""
        self.shard = shard
        self._folder = folder
        self._followers: dict[int, _FollowerAddress] = {}  # by rank
        store: dist.Store
        if folder:
            store = dist.FileStore(f"{folder}/store", shard.size)
            store.set_timeout(START_TIMEOUT)
            # All ranks are on this machine, so keep gloo and NCCL from listening on the network.
            loopback = socket.if_indextoname(1)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        else:
            store, *_ = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
        # torchrun keeps its store when it restarts the ranks, with the old addresses in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        #: The ranks also set up their process group for collectives through this store.
        self.store = dist.PrefixStore(f"manylora{attempt}", store)

    def listen(self, handlers: Handlers) -> None:
        """On a follower: give each connection to its purpose's handler, in a thread of its own."""
        token = secrets.token_hex()
        if self._folder:
            path = f"{self._folder}/rank{self.shard.rank}"
            listener = socket.create_server(path, family=socket.AF_UNIX)  # type: ignore[arg-type]
            address = _FollowerAddress(path, token)
        else:
            family, host = _address_towards_master()
            listener = socket.create_server((host, 0), family=family)
            address = _FollowerAddress(listener.getsockname()[:2], token)
        threading.Thread(target=_accept, args=(listener, token, handlers), daemon=True).start()
        self.store.set(f"address{self.shard.rank}", msgspec.json.encode(address).decode())

    def connect(self, purpose: Purpose) -> list[Connection]:
        """On rank 0: open a new connection to each follower. The first call waits for them."""
        return [self._connect_to(rank, purpose) for rank in range(1, self.shard.size)]

    def _connect_to(self, rank: int, purpose: Purpose) -> Connection:
        if rank not in self._followers:
            published = self.store.get(f"address{rank}")
            self._followers[rank] = msgspec.json.decode(published, type=_FollowerAddress)
        follower = self._followers[rank]
        if isinstance(follower.address, str):
            sock = socket.socket(socket.AF_UNIX)
            sock.connect(follower.address)
        else:
            sock = socket.create_connection(follower.address)
        connection = _as_connection(sock)
        connection.send_bytes(f"{follower.token} {purpose}".encode())
        return connection


def _accept(listener: socket.socket, token: str, handlers: Handlers) -> None:
    while True:
        connection = _as_connection(listener.accept()[0])
        threading.Thread(target=_handshake, args=(connection, token, handlers), daemon=True).start()
        del connection  # so that it closes when its handler drops it


def _handshake(connection: Connection, token: str, handlers: Handlers) -> None:
    """Read the token and the purpose, and run that purpose's handler if the token is right."""
    with suppress(OSError, EOFError):
        if connection.poll(_HANDSHAKE_SECONDS):
            sent_token, _, purpose = connection.recv_bytes(_MAX_HANDSHAKE_BYTES).partition(b" ")
            if hmac.compare_digest(sent_token, token.encode()):
                handlers[purpose.decode()](connection)


def _as_connection(sock: socket.socket) -> Connection:
    """Wrap a socket for its framing of messages. Only bytes are sent, and nothing is pickled."""
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(sock.detach())


def _address_towards_master() -> tuple[socket.AddressFamily, str]:
    """This machine's address on the route to torchrun's first machine.

    Connecting a UDP socket chooses the route, and sends nothing.
    """
    master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    family, *_, address = min(socket.getaddrinfo(*master, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]
