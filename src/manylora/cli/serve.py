"""`manylora serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from manylora.cli.launch import Launch, LoraDirs, with_launch_flags
from manylora.cli.process import run
from manylora.spec.options import ServerOptions


@with_launch_flags
def serve(
    launch: Launch,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    lora_dir: LoraDirs = None,
    state_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep what is loaded while serving, across restarts."),
    ] = None,
) -> None:
    """Serve a model and its adapters over OpenAI's API."""
    from manylora.frontend.frontend import Frontend
    from manylora.server import app

    frontend = Frontend(launch.settings, launch.adapters, launch.names, lora_dir or (), state_dir)
    run(app.serve(frontend, ServerOptions(host=host, port=port)), status_on_sigterm=0)
