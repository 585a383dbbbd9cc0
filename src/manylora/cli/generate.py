"""`manylora generate`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer
from typer import Option

from manylora.cli.launch import (
    Launch,
    LoraDirs,
    with_launch_flags,
    with_quota_flags,
    with_text_flags,
)
from manylora.cli.process import import_frontend, run
from manylora.spec.errors import ManyloraError
from manylora.spec.options import Quotas, TextOptions

_STANDARD = Path("-")


@with_launch_flags
@with_text_flags
@with_quota_flags
def generate(
    launch: Launch,
    source: Annotated[
        Path,
        Option(
            "--input",
            metavar="FILE",
            help="A completions or chat request body on each line; - is standard input.",
        ),
    ],
    target: Annotated[
        Path,
        Option("--output", metavar="FILE", help="A reply on each line; - is standard output."),
    ] = _STANDARD,
    lora_dir: LoraDirs = None,
    *,
    text: TextOptions,
    quotas: Quotas,
) -> None:
    """Answer a JSONL file of requests, in order. Exits with 1 if any line got an error."""
    data = _read(source)
    if target != _STANDARD:
        _check_target(target, source)

    async def work() -> int:
        await import_frontend()
        from manylora.frontend.frontend import Frontend
        from manylora.server.api.openai.lines import answer_lines, split_lines

        lines, model = split_lines(data), (launch.settings, launch.adapters, launch.names)
        async with Frontend(*model, lora_dir or (), None, quotas, text, launch.pinned) as frontend:
            with _writing(target) as output:  # only now, so that a failed start keeps older answers
                return await answer_lines(lines, frontend, output)

    if run(work(), model=launch.settings.model):
        raise typer.Exit(1)


def _read(source: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if source == _STANDARD else source.read_bytes()
    except OSError as error:
        raise typer.BadParameter(f"{source}: {error.strerror}.", param_hint="--input") from error


def _check_target(target: Path, source: Path) -> None:
    try:
        if target.is_file() and source != _STANDARD and target.samefile(source):
            raise typer.BadParameter("it is the input file too.", param_hint="--output")
        if not target.is_fifo():  # its reader would take the closing for the end
            target.open("ab").close()
    except OSError as error:
        raise typer.BadParameter(f"{target}: {error.strerror}.", param_hint="--output") from error


@contextmanager
def _writing(target: Path) -> Iterator[BinaryIO]:
    try:
        if target == _STANDARD:
            yield sys.stdout.buffer
        else:
            with target.open("wb") as output:
                yield output
    except OSError as error:
        raise ManyloraError(f"cannot write the answers: {error.strerror}.") from error
