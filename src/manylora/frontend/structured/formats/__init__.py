"""The formats of tool calls and of reasoning, one family of models a file.

Each module here lists its formats in `FORMATS`, and needs no mention anywhere else.
`format_base.py` says what a format must define.
"""

import importlib
import pkgutil
from typing import TypeVar

from manylora.frontend.structured.format_base import Format, ReasoningFormat, ToolFormat
from manylora.spec.errors import ModelError
from manylora.spec.options import TextOptions

F = TypeVar("F", bound=Format)


def _collect(kind: type[F]) -> dict[str, F]:
    """Return all formats of one kind by name, with the generic ones last.

    Other formats use a generic one's markers too, so `choose` must try those first.
    """
    found: list[F] = []
    for module in pkgutil.iter_modules(__path__):
        formats = importlib.import_module(f"{__name__}.{module.name}").FORMATS
        found += [each for each in formats if isinstance(each, kind)]
    found.sort(key=lambda each: each.is_generic)
    return {each.name: each for each in found}


TOOL_FORMATS = _collect(ToolFormat)
REASONING_FORMATS = _collect(ReasoningFormat)
#: What `--tool-format` and `--reasoning` take.
TOOL_OPTIONS = ("auto", *sorted(TOOL_FORMATS))
REASONING_OPTIONS = ("auto", *sorted(REASONING_FORMATS), "none")


def choose(formats: dict[str, F], option: str, template: str) -> F | None:
    """Return the format that a flag names, or with "auto" the one that the chat template shows.

    Return None if the template shows none, and for the option "none", which is no format's name.
    """
    if option != "auto":
        return formats.get(option)
    return next((each for each in formats.values() if each.recognizes(template)), None)


def check_format_names(options: TextOptions) -> None:
    """Raise `ModelError` if an option names no format."""
    for field, known in (("tool_format", TOOL_OPTIONS), ("reasoning", REASONING_OPTIONS)):
        value = getattr(options, field)
        if value not in known:
            raise ModelError(f"{field} is {value!r:.100}; it must be one of {', '.join(known)}.")
