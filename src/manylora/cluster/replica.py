"""One replica: it runs an ordinary server, relays requests to it, and gives it the shared names.

The *names* say which files each of the cluster's adapters has. The *coordinator* orders changes to
them, and the *storage*, which all machines share, keeps them and the files.
"""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from pathlib import Path

import msgspec

from manylora.cluster.messages import BODY_FILE, RelayedRequest, RelayedResponse
from manylora.cluster.names.coordinator import CoordinatorHandle
from manylora.cluster.names.service import NameService
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.names.wire import ReplicaSettings
from manylora.cluster.server_process import ServerProcess
from manylora.server.errors import ErrorInfo, error_info
from manylora.server.relayed import REPLICA_VARIABLE
from manylora.spec.errors import ManyloraError


class Replica:
    """It needs no Ray; `actors.py` makes a deployment of it."""

    folder: Path  # private to the replica and its server, and removed when the server ends

    def __init__(
        self,
        arguments: Sequence[str],
        coordinator: CoordinatorHandle,
        storage: SharedStorage,
        cache_size: int,
    ) -> None:
        """`arguments` follow `manylora serve`. `cache_size` limits the adapters' files on disk."""
        self.server = ServerProcess(arguments)
        self._names = NameService(coordinator, storage)
        self._storage = storage
        self._cache_size = cache_size

    async def start(self) -> None:
        """Start the server, after opening the Unix socket on which it asks for names and files."""
        self.folder = Path(tempfile.mkdtemp(prefix="manylora-replica-"))
        self._listener = await self._names.listen(self.folder)
        settings = msgspec.json.encode(ReplicaSettings(str(self.folder), self._cache_size))
        try:
            await self.server.start(self.folder, {REPLICA_VARIABLE: settings.decode()})
        except BaseException:
            self._listener.close()
            raise

    async def close(self) -> None:
        await self.server.close()
        self._listener.close()

    async def relay(
        self, request: RelayedRequest
    ) -> AsyncGenerator[RelayedResponse | bytes | ErrorInfo, None]:
        """Yield the server's response, and then its events if it streams.

        If the server or the storage fails, an `ErrorInfo` takes the place of whatever is left.
        """
        try:
            # An admin request, such as a load, must finish even if its client leaves.
            if request.uninterrupted:
                yield await asyncio.shield(self._send_whole(request))
                return
            async with aclosing(self.server.stream(request)) as parts:
                async for part in parts:
                    yield part
        except ManyloraError as error:
            yield error_info(error)

    async def _send_whole(self, request: RelayedRequest) -> RelayedResponse:
        """Send a request whose body may have come by the shared storage."""
        if request.body_blob is None:
            return await self.server.send(request)
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            await asyncio.to_thread(self._storage.fetch, request.body_blob, Path(folder))
            with Path(folder, BODY_FILE).open("rb") as body:
                return await self.server.send(request, body)
