"""`manylora verify`: whether the engine gives transformers and PEFT's answers on this machine."""

import asyncio
from importlib.util import find_spec
from typing import Annotated

import typer
from typer import Option

from manylora.cli.engine_flags import EngineArgs, with_engine_flags
from manylora.cli.process import import_frontend, logger, run
from manylora.spec.errors import ManyloraError

_BASE_ROW = "(base)"


@with_engine_flags
def verify(
    engine: EngineArgs,
    prompt: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A text to score, in place of the built-in ones. Repeatable."),
    ] = None,
) -> None:
    """Compare log-probabilities with transformers and PEFT's. Exits with 1 if they are off."""
    if engine.settings.load_format == "dummy":
        raise typer.BadParameter("verify needs the real weights.", param_hint="--load-format")
    if engine.settings.torchrun:
        raise typer.BadParameter("verify runs on one machine; start it without torchrun.")
    if not run(_compare(engine, prompt), model=engine.settings.model):
        raise typer.Exit(1)


async def _compare(engine: EngineArgs, prompts: list[str] | None) -> bool:
    """Print a row for the base model and for each adapter, and return whether all pass."""
    if find_spec("peft") is None:
        raise ManyloraError("verify needs PEFT: pip install 'manylora[verify]'.")
    await import_frontend()
    from manylora.frontend.frontend import Frontend
    from manylora.verify.comparison import format_header, format_row
    from manylora.verify.samples import DEFAULT_PROMPTS, take_samples

    frontend = Frontend(engine.settings, engine.adapters, engine.names, pinned=engine.pinned)
    async with frontend:
        info = frontend.engine.info
        names = [None, *engine.adapters]
        samples = await take_samples(frontend, names, prompts or DEFAULT_PROMPTS)

    logger.info("the engine has ended; now transformers and PEFT score the same tokens")
    from manylora.verify.reference import Reference

    reference = Reference(frontend.base, engine.settings, info.dtype)
    width = max(len(name or _BASE_ROW) for name in names)
    print(f"{info.dtype} on {info.device_name}, against transformers and PEFT in float32")
    print(format_header(width), flush=True)
    all_pass = True
    for name in names:
        source = None if name is None else engine.adapters[name]
        try:
            comparison = await asyncio.to_thread(reference.compare, samples[name], source)
        except ManyloraError as error:
            print(f"{name or _BASE_ROW:<{width}}  not compared: {error}", flush=True)
            all_pass = False
            continue
        print(format_row(name or _BASE_ROW, width, comparison), flush=True)
        all_pass &= comparison.passes
    return all_pass
