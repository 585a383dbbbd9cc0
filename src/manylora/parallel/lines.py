"""Connections from rank 0 to each other rank, for all that is not a tensor. They carry bytes."""

import hmac
import os
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec
import torch.distributed as dist

from manylora.parallel.group import START_TIMEOUT
from manylora.spec.shards import Shard

_GREETING_SECONDS = 10


class _Address(msgspec.Struct):
    where: str | tuple[str, int]
    token: str  # so that a stray connection is dropped


class Lines:
    def __init__(self, shard: Shard, folder: str | None) -> None:
        """The ranks meet in a private `folder`, or without one where torchrun says."""
        self.shard, self._folder = shard, folder
        self._addresses: dict[int, _Address] = {}
        store: dist.Store
        if folder:
            store = dist.FileStore(f"{folder}/store", shard.size)
            store.set_timeout(START_TIMEOUT)
            for backend in ("GLOO", "NCCL"):  # or they listen on the network
                os.environ.setdefault(f"{backend}_SOCKET_IFNAME", socket.if_indextoname(1))
        else:
            store, *_ = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self.store = dist.PrefixStore(f"manylora{attempt}", store)

    def listen(self, handlers: Mapping[str, Callable[[Connection], None]]) -> None:
        """On a follower: each connection goes to its purpose's handler, in a thread of its own."""
        if self._folder:
            path = f"{self._folder}/rank{self.shard.rank}"
            listener = socket.create_server(path, family=socket.AF_UNIX)  # type: ignore[arg-type]
            address = _Address(path, secrets.token_hex())
        else:
            family, host = _facing_master()
            listener = socket.create_server((host, 0), family=family)
            address = _Address(listener.getsockname()[:2], secrets.token_hex())

        def greet(line: Connection) -> None:
            with suppress(OSError, EOFError):
                if line.poll(_GREETING_SECONDS):
                    token, _, purpose = line.recv_bytes(128).partition(b" ")
                    if hmac.compare_digest(token, address.token.encode()):
                        handlers[purpose.decode()](line)

        def accept() -> None:
            while True:
                line = _line(listener.accept()[0])
                threading.Thread(target=greet, args=(line,), daemon=True).start()
                del line  # it closes with its last user

        threading.Thread(target=accept, daemon=True).start()
        self.store.set(f"line{self.shard.rank}", msgspec.json.encode(address).decode())

    def connect(self, purpose: str) -> list[Connection]:
        """On rank 0: a new connection to each follower. The first call waits for them."""
        lines = []
        for rank in range(1, self.shard.size):
            if rank not in self._addresses:
                found = self.store.get(f"line{rank}")
                self._addresses[rank] = msgspec.json.decode(found, type=_Address)
            address = self._addresses[rank]
            if isinstance(address.where, str):
                (plug := socket.socket(socket.AF_UNIX)).connect(address.where)
            else:
                plug = socket.create_connection(address.where)
            lines.append(_line(plug))
            lines[-1].send_bytes(f"{address.token} {purpose}".encode())
        return lines


def _line(plug: socket.socket) -> Connection:
    if plug.family != socket.AF_UNIX:
        plug.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(plug.detach())


def _facing_master() -> tuple[socket.AddressFamily, str]:
    """This machine's address on the way to torchrun's first. Nothing is sent."""
    master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    family, *_, address = min(socket.getaddrinfo(*master, type=socket.SOCK_DGRAM))
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]
