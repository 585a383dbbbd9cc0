"""A rank's process. Rank 0 passes messages to and from the loop until the front is gone."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
import zmq

from manylora.adapters.canonical import decode
from manylora.engine.follower import follow
from manylora.engine.followers import Followers, watch, watch_steps
from manylora.engine.loop import Engine
from manylora.engine.wire import BEAT_SECONDS, Launch, open_socket
from manylora.parallel.lines import Lines
from manylora.runner.placement import Placement
from manylora.runner.startup import start_runner
from manylora.spec import messages
from manylora.spec.errors import ModelError
from manylora.spec.model import read_model

Send = Callable[[messages.FromEngine], None]


class _Forward(logging.Handler):
    """Log lines go to the front, where the user's logging is set up."""

    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(messages.Log(record.levelno, record.getMessage()))


def _end_with_front(launch: Launch) -> None:
    while os.read(0, 1):
        pass
    for peer in launch.peers:  # a frozen one would not see that the front is gone
        with suppress(ProcessLookupError):
            os.kill(peer, signal.SIGKILL)
    shutil.rmtree(launch.sockets, ignore_errors=True)
    os._exit(0)


def _beat(send: Send) -> None:
    while True:
        time.sleep(BEAT_SECONDS)
        send(messages.Beat())


def _serve(engine: Engine, commands: Any, adapters: Any, send: Send) -> None:
    poller, decoder = zmq.Poller(), msgspec.msgpack.Decoder(messages.ToEngine)
    for source in (commands, adapters, engine.intake.doorbell):
        poller.register(source, zmq.POLLIN)
    busy = False
    while True:
        while ready := dict(poller.poll(0 if busy else None)):
            busy = True
            if commands in ready:
                engine.handle(decoder.decode(commands.recv()))
            if adapters in ready:
                frames = [frame.buffer for frame in adapters.recv_multipart(copy=False)]
                engine.intake.offer(partial(decode, frames))
                del frames
            if engine.intake.doorbell in ready:
                engine.intake.silence()
        engine.step_began = time.monotonic()
        busy, engine.step_began = engine.step(), None
        for message in engine.take_news():
            send(message)


def main(launch: Launch) -> None:
    front = threading.Thread(target=_end_with_front, args=(launch,), daemon=True)
    front.start()
    context, lock = zmq.Context(), threading.Lock()
    events = open_socket(context, launch.sockets, "events", front=False)

    def send(message: messages.FromEngine) -> None:
        with lock:
            events.send(msgspec.msgpack.encode(message))

    def end(reason: str) -> NoReturn:
        send(messages.Ended(reason))
        front.join()  # which kills every rank, and must hear why first
        raise SystemExit

    torch.set_grad_enabled(False)
    settings, folder = launch.settings, Path(launch.folder)
    try:
        placement = Placement.of(settings, launch.replica, launch.rank)
        lines = None
        if settings.tp > 1:
            lines = Lines(placement.shard, None if settings.torchrun else launch.sockets)
            if launch.rank:
                follow(settings, placement, lines, folder)
            watch(lines, end)
        logger = logging.getLogger("manylora")
        logger.setLevel(logging.INFO)
        logger.addHandler(_Forward(send))
        model = read_model(folder, settings.quantization)
        runner, info = start_runner(
            settings, model, folder, placement, lines.store if lines else None
        )
    except ModelError as error:
        send(messages.Refused(str(error)))
        front.join()
        return
    engine = Engine(runner, info, model.rope.long_after, settings, Followers(lines, model))
    if runner.on_gpu:  # where no step is long; on a CPU only a wait for other ranks tells
        watch_steps(lambda: engine.step_began, end)
    elif group := runner.ops.group:
        watch_steps(lambda: group.waiting_since, end)
    gc.freeze()  # or each full collection walks all of torch, for longer than a step takes
    sys.setswitchinterval(0.0005)  # how long a thread that packs an adapter can hold up the loop
    commands = open_socket(context, launch.sockets, "commands", front=False)
    adapters = open_socket(context, launch.sockets, "adapters", front=False)
    send(info)
    threading.Thread(target=_beat, args=(send,), daemon=True).start()
    _serve(engine, commands, adapters, send)


if __name__ == "__main__":
    try:
        main(msgspec.json.decode(sys.argv[1], type=Launch))
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # without waiting for threads, or for a device that may be stuck
