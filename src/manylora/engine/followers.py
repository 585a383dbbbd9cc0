"""Rank 0's side of the other ranks: it sends them plans and adapters, and watches over them."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec

from manylora.adapters.canonical import Adapter, encode
from manylora.adapters.sharding import share
from manylora.engine.wire import BEAT_SECONDS, SILENCE_SECONDS
from manylora.parallel.lines import Lines
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec
from manylora.spec.plan import StepPlan
from manylora.spec.sites import model_sites


class Offer:
    """An adapter that the followers have laid out. They drop it if this is dropped unwritten."""

    def __init__(self, lines: list[Connection]) -> None:
        self._lines = lines
        self.pages = max(self._answers(), default=0)  # the most that a rank needs

    def write(self, pages: list[int], own: Callable[[], None]) -> None:
        """Every rank fills these pages of its host cache. Afterwards none writes any more."""
        for line in self._lines:
            line.send_bytes(msgspec.msgpack.encode(pages))
        try:
            own()
        finally:
            self._answers()

    def _answers(self) -> list[int]:
        answers = [msgspec.msgpack.decode(line.recv_bytes()) for line in self._lines]
        for rank, answer in enumerate(answers, 1):
            if isinstance(answer, str):
                raise AdapterError(f"on rank {rank}: {answer}")
        return answers


class Followers:
    """Made without arguments, there are none."""

    def __init__(self, lines: Lines | None = None, model: ModelSpec | None = None) -> None:
        self._lines = lines
        self._plans = lines.connect("plans") if lines else []
        shards = [replace(lines.shard, rank=r) for r in range(1, lines.shard.size)] if lines else []
        self._sites = [model_sites(model, shard) for shard in shards if model]
        self._arrivals: Counter[str] = Counter()

    @property
    def copying(self) -> bool:
        return bool(self._arrivals)

    def send(self, plan: StepPlan) -> None:
        if self._plans and (plan.chunks or plan.starts or plan.loads):
            data = msgspec.msgpack.encode(plan)
            for line in self._plans:
                line.send_bytes(data)

    def arrived(self, here: list[str]) -> list[str]:
        """The adapters that are now in the pool of every rank."""
        self._arrivals.update(here)
        for line in self._plans if self._arrivals else ():
            while line.poll():
                self._arrivals[line.recv_bytes().decode()] += 1
        everywhere = [d for d, ranks in self._arrivals.items() if ranks > len(self._plans)]
        for digest in everywhere:
            del self._arrivals[digest]
        return everywhere

    def offer(self, adapter: Adapter) -> Offer:
        """It blocks, and any thread may call it."""
        lines = self._lines.connect("adapter") if self._lines else []
        for line, sites in zip(lines, self._sites, strict=True):
            for frame in encode(share(adapter, sites)):
                line.send_bytes(frame)
        return Offer(lines)


def keep_pulse(
    line: Connection, peer: str, end: Callable[[str], NoReturn], patience: int = SILENCE_SECONDS
) -> NoReturn:
    """Both ends of the line call this."""
    silent = 0.0  # counted and not timed, since this process may be the one that was suspended
    with suppress(OSError, EOFError):
        while silent < patience:
            line.send_bytes(b"")
            time.sleep(BEAT_SECONDS)
            silent += BEAT_SECONDS
            while line.poll():
                silent = 0
                line.recv_bytes()
        end(f"{peer} has been silent for {patience} seconds.")
    end(f"{peer} has died; see its log.")


def watch(lines: Lines, end: Callable[[str], NoReturn]) -> None:
    """Call `end` if a follower dies or falls silent."""
    for rank, line in enumerate(lines.connect("pulse"), 1):
        threading.Thread(target=keep_pulse, args=(line, f"rank {rank}", end), daemon=True).start()


def watch_steps(began: Callable[[], float | None], end: Callable[[str], NoReturn]) -> None:
    """Call `end` if a wait does not end although every process is alive."""

    def check() -> None:
        since, waited = None, 0.0
        while waited < SILENCE_SECONDS:
            time.sleep(BEAT_SECONDS)
            waited = waited + BEAT_SECONDS if since and since == began() else 0
            since = began()
        end(f"a rank or its device is stuck: a step has waited for {SILENCE_SECONDS} seconds.")

    threading.Thread(target=check, daemon=True).start()
