"""A rank other than the first. It holds its share of everything, and does what the plans say."""

import gc
import logging
import os
import queue
import signal
import sys
import traceback
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import msgspec
import torch

from manylora.adapters.canonical import decode
from manylora.adapters.packing import Packing
from manylora.adapters.sharding import within_share
from manylora.checkpoint.source import locate
from manylora.engine.followers import keep_pulse
from manylora.engine.wire import SILENCE_SECONDS
from manylora.parallel.lines import Lines
from manylora.runner.placement import Placement
from manylora.runner.runner import Runner
from manylora.runner.startup import start_runner
from manylora.spec.errors import AdapterError, ModelError
from manylora.spec.model import read_model
from manylora.spec.plan import StepPlan
from manylora.spec.settings import Settings


def follow(settings: Settings, placement: Placement, lines: Lines, folder: Path | None) -> NoReturn:
    """Without a `folder`, the model's files are still to be found."""
    ready: Future[Runner] = Future()
    plans: queue.SimpleQueue[Connection] = queue.SimpleQueue()
    lines.listen(
        {
            # Later than the front, which can tell its clients why.
            "pulse": partial(keep_pulse, peer="rank 0", end=_end, patience=SILENCE_SECONDS + 5),
            "plans": plans.put,
            "adapter": lambda line: _take_adapter(line, ready.result()),
        }
    )
    folder = folder or locate(settings.model, weights=settings.load_format != "dummy")
    ready.set_result(
        start_runner(
            settings, read_model(folder, settings.quantization), folder, placement, lines.store
        )[0]
    )
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # rank 0 may be draining; this ends with it
    gc.freeze()
    sys.setswitchinterval(0.0005)
    _obey(plans.get(), ready.result())


def _obey(line: Connection, runner: Runner) -> NoReturn:
    decoder, host_cache = msgspec.msgpack.Decoder(StepPlan), runner.host_cache
    while True:
        if line.poll(0 if host_cache.copying else None):
            plan = decoder.decode(line.recv_bytes())
            if plan.loads:  # rank 0 knows only that its own device has done with these pages
                host_cache.wait_for_steps()
            runner.sample(runner.forward(plan), {})  # rank 0's tokens replace these
        for digest in host_cache.arrived():
            line.send_bytes(digest.encode())


def _take_adapter(line: Connection, runner: Runner) -> None:
    """The other end of an `Offer`. Each answer is a number, or why this rank refuses."""
    try:
        adapter = decode([memoryview(bytearray(line.recv_bytes())) for _ in range(2)])
        packing = Packing(adapter, within_share(runner.ops.sites), runner.ops.layout)
        line.send_bytes(msgspec.msgpack.encode(packing.footprint.pages))
        runner.host_cache.write(packing, msgspec.msgpack.decode(line.recv_bytes(), type=list[int]))
        line.send_bytes(msgspec.msgpack.encode(0))
    except (AdapterError, MemoryError, RuntimeError) as error:
        line.send_bytes(msgspec.msgpack.encode(str(error) or repr(error)))


def follow_if_asked(settings: Settings) -> Settings:
    """Under torchrun, never return but on rank 0, which goes on to start the front."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return settings
    if (processes := int(os.environ["WORLD_SIZE"])) != settings.tp or settings.replicas > 1:
        raise ModelError(
            f"torchrun has started {processes} ranks; give --tp {processes}, and no --dp."
        )
    settings = msgspec.structs.replace(settings, torchrun=True)
    if not (rank := int(os.environ["RANK"])):
        return settings
    logging.basicConfig(format=f"%(asctime)s rank {rank}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("manylora").setLevel(logging.INFO)
    torch.set_grad_enabled(False)
    try:
        placement = Placement.of(settings, 0, rank)
        follow(settings, placement, Lines(placement.shard, None), None)
    except EOFError:  # if rank 0 has failed, its own torchrun says so
        os._exit(0)
    except ModelError as error:
        _end(str(error))
    except BaseException:
        _end(traceback.format_exc())


def _end(reason: str) -> NoReturn:
    print(f"A follower ends: {reason}", file=sys.stderr, flush=True)
    os._exit(1)
