"""Flags that are made from a struct's fields, and groups of flags that commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from typer import BadParameter, Option

from manylora.spec.errors import ManyloraError
from manylora.spec.settings import parse_size

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


def with_flags(
    name: str, read: Callable[..., Any]
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Give typer the parameters of `read` in place of `name`, which gets what `read` returns.

    Where both have a flag of one name, `read` goes without.
    """

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        own = dict(inspect.signature(command).parameters)
        shared = {key: p for key, p in inspect.signature(read).parameters.items() if key not in own}

        @functools.wraps(command)
        def run(**flags: Any) -> T:
            try:
                value = read(**{key: flags.pop(key) for key in shared if key in flags})
            except (ManyloraError, msgspec.ValidationError) as error:
                raise BadParameter(str(error)) from error
            return command(**{name: value}, **flags)

        groups = [shared.values() if key == name else [flag] for key, flag in own.items()]
        return _signed(run, [flag for group in groups for flag in group])

    return decorate


def flags_of(kind: type[S], without: Sequence[str] = (), **shown: Any) -> Callable[..., S]:
    """Each field has a flag with its name and default. Only those in `shown` are in `--help`."""

    def read(**flags: Any) -> S:
        return msgspec.convert({key: v for key, v in flags.items() if v is not None}, kind)

    flags = []
    for field in msgspec.structs.fields(kind):
        if field.name in without:
            continue
        option = shown.get(field.name) or Option(hidden=True)
        form, default = field.type, Parameter.empty if field.required else field.default
        literals = [each for each in (form, *get_args(form)) if get_origin(each) is Literal]
        if literals:
            option.parser = functools.partial(one_of, get_args(literals[0]))
        elif get_origin(form) is dict:
            option.parser, default = option.parser or json_object, None
        if get_origin(form) is tuple:
            form, default = list[str] | None, None
        elif option.parser:
            form = str | None
        annotation = Annotated[form, option]  # type: ignore[valid-type]
        flags.append(
            Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return _signed(read, flags)


def _signed(function: Callable[..., T], flags: list[Parameter]) -> Callable[..., T]:
    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    function.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    function.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return function


def one_of(choices: Sequence[str], text: str) -> str:
    if text not in choices:
        raise BadParameter(f"{text!r} is not supported; choose one of {', '.join(choices)}.")
    return text


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ManyloraError as error:
        raise BadParameter(str(error)) from error


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise BadParameter(
            f"{text!r:.200} is not a JSON object ({error}). In a shell, put it in single quotes."
        ) from error
