"""`manylora serve`."""

import logging
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Context, Option

from manylora.cli.flags import flags_of, json_object, one_of, with_flags
from manylora.cli.launch import (
    Launch,
    LoraDirs,
    with_launch_flags,
    with_quota_flags,
    with_text_flags,
)
from manylora.cli.process import import_frontend, run
from manylora.spec.errors import RequestError
from manylora.spec.options import Quotas, ServerOptions, TextOptions
from manylora.spec.sampling import Sampling

_QUOTAS = textwrap.fill(
    "Limits on requests: " + ", ".join(f"--{name}" for name in Quotas.__struct_fields__), 76
).replace("_", "-")
EPILOG = f"\b\n{_QUOTAS}.\n\nSGLang's, vLLM's and LoRAX's flags work too; see docs/migrating.md."
_LEVELS = ("debug", "info", "warning", "error", "critical")
logger = logging.getLogger("manylora")


def _sampling(text: str) -> dict[str, Any]:
    fields = json_object(text)
    if unknown := fields.keys() - set(Sampling.__struct_fields__):
        raise BadParameter(f"{min(unknown)!r} is not a sampling field.")
    try:
        Sampling(**fields)
    except RequestError as error:
        raise BadParameter(str(error)) from error
    return fields


def _level(text: str) -> str:
    return one_of(_LEVELS, {"trace": "debug", "warn": "warning"}.get(text.lower(), text.lower()))


_server = flags_of(
    ServerOptions,
    host=Option(metavar="HOST", help="The address to listen on."),
    port=Option(metavar="N", min=0, max=65535, help="0 takes any free port."),
    api_keys=Option("--api-key", metavar="KEY", help="For clients. Also MANYLORA_API_KEY."),
    admin_api_key=Option(metavar="KEY", help="To change adapters. Also MANYLORA_ADMIN_API_KEY."),
    lora_roots=Option(
        "--lora-root", metavar="DIR", help="Requests may load from here. Repeatable."
    ),
    drain_seconds=Option(metavar="S", min=0, help="How long requests may go on after SIGTERM."),
    default_sampling=Option(parser=_sampling, hidden=True),
)


@with_launch_flags
@with_flags("options", _server)
@with_text_flags
@with_quota_flags
def serve(
    context: Context,
    launch: Launch,
    *,
    lora_dir: LoraDirs = None,
    state_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep what is loaded while serving, across restarts."),
    ] = None,
    options: ServerOptions,
    text: TextOptions,
    quotas: Quotas,
    log_level: Annotated[
        str, Option(metavar="LEVEL", parser=_level, help="debug, info, warning or error.")
    ] = "info",
    config: Annotated[  # `rivals` has read it already
        str | None, Option(metavar="FILE", help="A YAML file of these flags.")
    ] = None,
) -> None:
    """Serve a model and its adapters over HTTP."""

    async def work() -> None:
        for note in context.obj.notes:  # whatever the level, as they say what the flags did
            logger.info("%s", note)
        for warning in context.obj.warnings:
            logger.warning("%s", warning)
        logger.setLevel(log_level.upper())
        await import_frontend()
        from manylora.frontend.frontend import Frontend
        from manylora.server import app

        frontend = Frontend(
            launch.settings,
            launch.adapters,
            launch.names,
            lora_dir or (),
            state_dir,
            quotas,
            text,
            pinned=launch.pinned,
        )
        await app.serve(frontend, options)

    run(work(), model=launch.settings.model, status_on_sigterm=0)
