"""Makes typer flags from the fields of a struct, and lets commands share groups of flags.

typer reads a command's flags from its signature, so both work by writing signatures.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo
from typer import BadParameter, Option

from manylora.spec.errors import ManyloraError
from manylora.spec.settings import format_size, parse_size

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


def with_flags(
    name: str, read: Callable[..., Any]
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Make a decorator that replaces a command's parameter `name` with the flags of `read`.

    The command then gets what `read` returns for those flags. If the command has a flag of the
    same name as one of `read`'s, the flag is the command's, and `read` is called without it.
    """

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        command_flags = inspect.signature(command).parameters
        group = {
            key: flag
            for key, flag in inspect.signature(read).parameters.items()
            if key not in command_flags
        }

        @functools.wraps(command)
        def run(**values: Any) -> T:
            group_values = {key: values.pop(key) for key in group if key in values}
            try:
                values[name] = read(**group_values)
            except (ManyloraError, msgspec.ValidationError) as error:
                raise BadParameter(str(error)) from error
            return command(**values)

        flags: list[Parameter] = []
        for key, flag in command_flags.items():
            flags.extend(group.values() if key == name else [flag])
        return _set_signature(run, flags)

    return decorate


def flags_of(struct: type[S], without: Sequence[str] = (), **options: Any) -> Callable[..., S]:
    """Make a function that builds `struct` and has a flag for each field, for `with_flags`.

    A flag has its field's name and default. `options` has each field's typer `Option`, with its
    help text. The fields in `without` get no flag.
    """

    def read(**values: Any) -> S:
        given = {key: value for key, value in values.items() if value is not None}
        return msgspec.convert(given, struct)

    fields = [field for field in msgspec.structs.fields(struct) if field.name not in without]
    flags = [_flag(field, options.get(field.name) or Option()) for field in fields]
    return _set_signature(read, flags)


def _flag(field: FieldInfo, option: Any) -> Parameter:
    """The parameter that typer reads as this field's flag. A value of None stands for no value."""
    flag_type = field.type
    default = Parameter.empty if field.required else field.default
    literals = [each for each in (field.type, *get_args(field.type)) if get_origin(each) is Literal]
    if literals:
        option.parser = functools.partial(one_of, get_args(literals[0]))
    elif get_origin(field.type) is dict:
        option.parser = option.parser or json_object
        default = None
    if option.parser is size and isinstance(default, int):
        option.show_default = format_size(default)

    if get_origin(field.type) is tuple:  # the flag can be repeated
        flag_type = list[str] | None
        default = None
    elif option.parser:
        flag_type = str | None
    annotation = Annotated[flag_type, option]  # type: ignore[valid-type]
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _set_signature(function: Callable[..., T], flags: list[Parameter]) -> Callable[..., T]:
    flags = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    function.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    function.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return function


def one_of(choices: Sequence[str], text: str) -> str:
    """Parse a flag's value that must be one of `choices`."""
    if text not in choices:
        raise BadParameter(f"{text!r} is not supported; choose one of {', '.join(choices)}.")
    return text


def size(text: str) -> int:
    """Parse a flag's value such as 512MiB into bytes."""
    try:
        return parse_size(text)
    except ManyloraError as error:
        raise BadParameter(str(error)) from error


def with_json_lists(values: list[str] | None) -> list[str]:
    """The values of a repeatable flag, each of which may be a JSON list of several.

    This is the `callback` of such a flag's typer `Option`.
    """
    flat = []
    for text in values or ():
        try:
            flat += msgspec.json.decode(text, type=list[str]) if text.startswith("[") else [text]
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BadParameter(
                f"{text!r:.200} is not a JSON list of strings. In a shell, put it in single quotes."
            ) from error
    return flat


def json_object(text: str) -> dict[str, Any]:
    """Parse a flag's value that must be a JSON object."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise BadParameter(
            f"{text!r:.200} is not a JSON object ({error}). In a shell, put it in single quotes."
        ) from error
