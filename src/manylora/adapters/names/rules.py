"""What an adapter may be called, and how errors quote its name."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from manylora.spec.errors import AdapterError, AdapterNotFoundError

MAX_NAME_CHARS = 256


class UnknownNameError(AdapterNotFoundError):
    """There is no such name or version, as opposed to one whose files are missing.

    Its message reveals no path, so a tenant may see it. The message about missing files is hidden.
    """


def check_name(name: str, reserved: Collection[str]) -> None:
    """Refuse a name that no adapter may have. `reserved` are the base model's names."""
    problem = name_problem(name, reserved)
    if problem:
        raise AdapterError(f'adapter "{_escaped(name)}": {problem}')


def name_problem(name: str, reserved: Collection[str]) -> str | None:
    """Why no adapter may have this name, or None if one may."""
    if not 0 < len(name) <= MAX_NAME_CHARS:
        return f"a name has 1 to {MAX_NAME_CHARS} characters, not {len(name)}."
    # The metric `lora_requests_info` lists names with commas between them.
    if "," in name or not name.isprintable() or name != name.strip():
        return "a name holds no comma or control character, and no space at either end."
    if name in reserved:
        return "this is the base model's name. Choose another."
    return None


def unknown_name(name: str) -> AdapterNotFoundError:
    return UnknownNameError(f'adapter "{_escaped(name)}": no adapter has this name.')


def unknown_version() -> AdapterNotFoundError:
    """Raise it within `naming_errors`, which adds the name."""
    return UnknownNameError(
        "it has no stored version with this digest. GET /v1/adapters/NAME lists its versions."
    )


def name_taken() -> AdapterError:
    """The error for a name in use. Raise it within `naming_errors`, which adds the name."""
    return AdapterError(
        "this name has already been loaded. Unload it first, or set load_inplace on "
        "/v1/load_lora_adapter."
    )


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Put the adapter's name in front of each `AdapterError`, and keep the error's class."""
    try:
        yield
    except AdapterError as error:
        raise type(error)(f'adapter "{name}": {error}') from error


def _escaped(name: str) -> str:
    """A name that may be any text, shortened and made printable for a message."""
    return repr(name[:MAX_NAME_CHARS])[1:-1]
