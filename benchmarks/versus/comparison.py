"""Plans the servers that some rows need, and measures the rows on them.

A *side* is manylora or vLLM. A *group* is servers that start at the same time. Only one row is ever
measured at a time, and only once all servers of its group have started.
"""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import psutil
import torch

from benchmarks import ceiling
from benchmarks.versus import memory, results
from benchmarks.versus.files import ModelFiles
from benchmarks.versus.measure import Figure, Measurer
from benchmarks.versus.rows import Row
from benchmarks.versus.servers import Server
from benchmarks.versus.sides import Launch, Side
from manylora.spec.errors import ManyloraError


@dataclass(frozen=True)
class Device:
    kind: str  # as torch has it
    name: str
    memory: int  # bytes

    @classmethod
    def find(cls) -> "Device":
        if not torch.cuda.is_available():
            return cls("cpu", "a CPU", psutil.virtual_memory().total)
        properties = torch.cuda.get_device_properties(0)
        return cls("cuda", properties.name, properties.total_memory)


@dataclass(frozen=True)
class PlannedServer:
    side: Side
    rows: list[Row]
    files: ModelFiles
    launch: Launch

    def start(self) -> Server:
        log = self.files.root.parent / f"{self.side.name}-{self.rows[0].name}.log"
        return Server(self.side.program, self.files.folder, self.launch, log)

    def describe(self) -> str:
        size = memory.server_bytes(self.rows, self.files) / memory.GIB
        names = " ".join(row.name for row in self.rows)
        line = self.launch.as_line()
        return f"{self.side.name}, {self.rows[0].model.shape}, {size:.0f} GiB: {names}\n    {line}"


def plan_servers(
    side: Side, rows: list[Row], work: Path, shared_bytes: int
) -> list[list[PlannedServer]]:
    """Group one side's servers so that each group fits in `shared_bytes`, or is a single server."""
    by_key: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        by_key[side.server_key(row)].append(row)
    servers = [(own, ModelFiles.write(work, own[0].model)) for own in by_key.values()]
    sizes = [memory.server_bytes(own, files) for own, files in servers]

    groups = []
    for indices in memory.fitting_together(sizes, shared_bytes):
        group = []
        for own, files in (servers[index] for index in indices):
            cache_bytes = memory.cache_bytes(own, files) if len(indices) > 1 else None
            group.append(PlannedServer(side, own, files, side.launch(own, files, cache_bytes)))
        groups.append(group)
    return groups


class Comparison:
    """Adds each run to the file at `path` as it ends. A failure costs only its own rows."""

    def __init__(self, path: Path, device: Device, rows: list[Row], timeout: float) -> None:
        self.failures = 0
        self._path = path
        self._device = device
        self._timeout = timeout
        self._machine = results.this_machine()
        self._runs = results.read_runs(path)
        results.check_comparable(self._runs, device.name, rows)
        results.write_runs(path, self._runs)  # so that a bad path shows before any server starts
        self._copy_speed = ceiling.copy_speed(device.kind)

    async def measure(self, group: list[PlannedServer]) -> None:
        with ExitStack() as stack:
            servers = [stack.enter_context(planned.start()) for planned in group]
            starts = [self._ready(*each) for each in zip(group, servers, strict=True)]
            *start_seconds, _ = await asyncio.gather(
                *starts, asyncio.to_thread(_write_adapters, group)
            )
            for planned, server, seconds in zip(group, servers, start_seconds, strict=True):
                if seconds is not None:
                    await self._measure_rows(planned, server, seconds)
                server.end()

    async def _ready(self, planned: PlannedServer, server: Server) -> float | None:
        """The seconds that a server took to start, or None if it did not."""
        try:
            seconds = await server.ready(self._timeout)
        except ManyloraError as error:
            self._fail(planned.side, planned.rows, error, server)
            server.end()
            return None
        print(f"{planned.side.name} has started for {planned.rows[0].name} in {seconds:.0f} s")
        return seconds

    async def _measure_rows(self, planned: PlannedServer, server: Server, start: float) -> None:
        measurer = Measurer(server, planned.files)
        for row in planned.rows:
            try:
                async with asyncio.timeout(self._timeout):
                    figure = await measurer.measure(row)
            except (ManyloraError, aiohttp.ClientError, TimeoutError) as error:
                self._fail(planned.side, [row], error, server)
            else:
                self._add(planned, row, figure, start)

    def _add(self, planned: PlannedServer, row: Row, figure: Figure, start: float) -> None:
        most = None
        if row.beside_ceiling:
            most = self._copy_speed / ceiling.bytes_per_token(planned.files.spec, row.workload)
        run = results.Run(
            row=row.name,
            shape=row.model.shape,
            side=planned.side.name,
            version=planned.side.version,
            value=figure.value,
            unit=results.TIME if row.cold else results.RATE,
            ceiling=most,
            device=self._device.name,
            machine=self._machine,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            flags=planned.launch.flags,
            environment=planned.launch.environment,
            extra=planned.side.extra.as_line(),
            start_seconds=start,
            client_cpu=figure.client_cpu,
            http_cpu=figure.http_cpu,
            report=figure.report,
        )
        self._runs.append(run)
        results.write_runs(self._path, self._runs)
        shares = f"the client at {run.client_cpu:.0%} of a core, HTTP at {run.http_cpu:.0%}"
        notes = f"{run.report.seconds:.1f} s, {shares}"
        print(f"{run.side:<10}{run.row:<20}{run.value:>10,.1f} {run.unit:<10}{notes}", flush=True)

    def _fail(self, side: Side, rows: list[Row], error: Exception, server: Server) -> None:
        self.failures += len(rows)
        names = " ".join(row.name for row in rows)
        print(f"{side.name:<10}{names} FAILED: {error!r:.600}\n{server.log_tail()}", flush=True)


def _write_adapters(group: list[PlannedServer]) -> None:
    for planned in group:
        for row in planned.rows:
            planned.files.write_adapters(row)
