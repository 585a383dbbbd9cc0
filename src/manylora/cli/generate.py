"""`manylora generate`: answers a file of requests, without a server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer
from typer import Option

from manylora.cli.engine_flags import EngineArgs, LoraDirs, with_engine_flags
from manylora.cli.process import import_frontend, run
from manylora.cli.request_flags import with_quota_flags, with_text_flags
from manylora.spec.errors import ManyloraError
from manylora.spec.options import Quotas, TextOptions

_STDIO = Path("-")  # as a file's name: standard input or output


@with_engine_flags
@with_text_flags
@with_quota_flags
def generate(
    engine: EngineArgs,
    source: Annotated[
        Path,
        Option(
            "--input",
            metavar="FILE",
            help="An OpenAI batch file, or a request's body on each line; - is standard input.",
        ),
    ],
    target: Annotated[
        Path,
        Option("--output", metavar="FILE", help="A reply on each line; - is standard output."),
    ] = _STDIO,
    lora_dir: LoraDirs = None,
    *,
    text: TextOptions,
    quotas: Quotas,
) -> None:
    """Answer a JSONL file of requests, in order. Exits with 1 if any line got an error."""
    data = _read(source)
    if target != _STDIO:
        _check_target(target, source)

    async def work() -> int:
        await import_frontend()  # in a thread, so that the imports below find torch loaded
        from manylora.frontend.frontend import Frontend
        from manylora.server.api.openai.lines import answer_lines, split_lines

        lines = split_lines(data)
        frontend = Frontend(
            engine.settings,
            engine.adapters,
            engine.names,
            lora_dir or (),
            quotas=quotas,
            text=text,
            pinned=engine.pinned,
        )
        async with frontend:
            # The output is opened only now, so that a failed start keeps the older answers.
            with _writing(target) as output:
                return await answer_lines(lines, frontend, output)

    failed = run(work(), model=engine.settings.model)
    if failed:
        raise typer.Exit(1)


def _read(source: Path) -> bytes:
    try:
        return sys.stdin.buffer.read() if source == _STDIO else source.read_bytes()
    except OSError as error:
        raise typer.BadParameter(f"{source}: {error.strerror}.", param_hint="--input") from error


def _check_target(target: Path, source: Path) -> None:
    """Refuse an output that cannot be written before the model loads, and leave its content."""
    try:
        if target.is_file() and source != _STDIO and target.samefile(source):
            raise typer.BadParameter("it is the input file too.", param_hint="--output")
        if not target.is_fifo():  # a pipe's reader would take the close for the end of the output
            target.open("ab").close()
    except OSError as error:
        raise typer.BadParameter(f"{target}: {error.strerror}.", param_hint="--output") from error


@contextmanager
def _writing(target: Path) -> Iterator[BinaryIO]:
    try:
        if target == _STDIO:
            yield sys.stdout.buffer
        else:
            with target.open("wb") as output:
                yield output
    except OSError as error:
        raise ManyloraError(f"cannot write the answers: {error.strerror}.") from error
