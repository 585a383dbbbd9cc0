"""The flags of every command that starts an engine."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option

from manylora.spec.errors import ModelError
from manylora.spec.settings import Settings, parse_size

LoraDirs = Annotated[
    list[Path] | None,
    Option(metavar="DIR", help="Each subfolder is an adapter, read on first use. Repeatable."),
]


class Launch(msgspec.Struct, frozen=True):
    settings: Settings
    adapters: dict[str, str]
    names: list[str]


def with_launch_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give typer the flags below in place of a command's first parameter, a `Launch`."""
    shared = inspect.signature(_read_flags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        try:
            launch = _read_flags(**{name: flags.pop(name) for name in shared})
        except ModelError as error:
            raise typer.BadParameter(str(error)) from error
        command(launch, **flags)

    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _read_flags(
    model: Annotated[str, Argument(metavar="MODEL", help="The base model: a folder or a hub id.")],
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="An adapter: a folder, a hub id or s3://. Repeatable."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="What requests call the base model, if not MODEL. Repeatable."),
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:1 or any torch device.")] = "auto",
    dtype: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    max_model_len: Annotated[
        int | None,
        Option(metavar="N", help="Most tokens in a prompt and its answer. Default: what fits."),
    ] = None,
    max_num_seqs: Annotated[
        int | None, Option(metavar="N", help="Most sequences that run at once.")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(metavar="N", help="Most tokens in one step.")
    ] = None,
    pool_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Device memory for KV and adapters together, such as 512MiB."),
    ] = None,
    host_cache: Annotated[
        str | None,
        Option(metavar="SIZE", help="Host memory for adapters. Default: half of what is free."),
    ] = None,
    load_format: Annotated[
        str, Option(help="auto, or dummy for random weights from config.json alone.")
    ] = "auto",
) -> Launch:
    settings = Settings(
        model=model,
        device=device,
        dtype=dtype,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        pool_size=None if pool_size is None else parse_size(pool_size),
        host_cache=None if host_cache is None else parse_size(host_cache),
        load_format=load_format,
    )
    names = list(dict.fromkeys(served_model_name or [model]))
    if not all(names):
        raise typer.BadParameter("the model's name is empty.")
    return Launch(settings, _adapters(lora or [], names), names)


def _adapters(items: list[str], base_names: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for item in items:
        name, _, source = item.partition("=")
        if not name or not source:
            problem = f"{item!r} is not like NAME=PATH."
        elif name in adapters or name in base_names:
            problem = f"the name {name!r} is taken already."
        else:
            adapters[name] = source
            continue
        raise typer.BadParameter(problem, param_hint="--lora")
    return adapters
