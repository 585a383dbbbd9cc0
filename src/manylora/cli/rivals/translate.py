"""From a launch line as argparse or clap reads it to one in our own flags."""

import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
from typer import BadParameter

from manylora.cli.rivals import effects as do
from manylora.cli.rivals.config import read_config
from manylora.cli.rivals.line import Line
from manylora.cli.rivals.table import DIFFERENCES, TABLE, Row

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_ORDER = {do.model: -1, do.priority: -1, do.expert_ranks: 1}  # some flags build on others


class _Use(NamedTuple):
    flag: str
    row: Row
    negated: bool
    values: Sequence[str] = ()


def translate(words: Sequence[str], ours: Mapping[str, Row]) -> Line:
    """`ours` has a row for each of our own flags, which hands it on."""
    rows = {**ours, **{name: row for row in TABLE for name in row.names()}}
    uses = _read_line(words, rows)
    lists = [use.row for use in uses if use.row.takes == "list" or use.row.repeats]
    for path in [use.values[0] for use in uses if use.flag == "--config"]:
        uses = [use for use in _read_file(path, rows) if use.row not in lists] + uses
    line = Line({use.flag for use in uses})
    for use in sorted(uses, key=lambda use: _ORDER.get(use.row.effect, 0)):  # else the last wins
        _apply(use, line)
    _read_environment(line)
    _note_differences(uses, ours, line)
    line.notes, line.warnings = list(dict.fromkeys(line.notes)), list(dict.fromkeys(line.warnings))
    return line


def _read_line(words: Sequence[str], rows: Mapping[str, Row]) -> list[_Use]:
    end = words.index("--") if "--" in words else len(words)
    loose: list[str] = []
    groups: list[tuple[_Use, list[str]]] = []
    for word in words[:end]:
        hungry = groups and groups[-1][0].row.takes != "switch" and not groups[-1][1]
        if re.match(r"--\w|-[a-zA-Z]", word) and (word[1] == "-" or word in rows or not hungry):
            flag, equals, value = word.partition("=")
            groups.append((_find(flag, rows), [value] if equals else []))
        else:
            (groups[-1][1] if groups else loose).append(word)
    # While the model is still to come, a list must not swallow it.
    named = loose or any(use.row.effect is do.model or use.flag == "--config" for use, _ in groups)
    uses = []
    for use, values in groups:
        if use.row.takes == "switch":
            taken = int(bool(values) and values[0].lower() in _TRUTH)
        else:
            taken = len(values) if named and use.row.takes != "value" else 1
        loose += values[taken:]
        if len(loose) > 1 and values[taken:]:
            raise BadParameter("it has a value too many.", param_hint=use.flag)
        uses.append(_checked(use, values[:taken]))
    loose += words[end + 1 :]
    if len(loose) + any(use.row.effect is do.model for use in uses) > 1:
        raise BadParameter("the model is named twice, or a word belongs to no flag.")
    return [_Use("MODEL", rows["--model"], False, [model]) for model in loose] + uses


def _read_file(path: str, rows: Mapping[str, Row]) -> list[_Use]:
    entries = read_config(path)
    try:
        uses = [_checked(_find(flag, rows), values) for flag, values in entries]
        if any(use.flag == "--config" for use in uses):
            raise BadParameter("one file cannot name another.")
    except BadParameter as error:
        problem = f"{path}: {error.param_hint or ''}{': ' * bool(error.param_hint)}{error.message}"
        raise BadParameter(problem, param_hint="--config") from error
    return uses


def _find(typed: str, rows: Mapping[str, Row]) -> _Use:
    """By its name, else by its start, where all that start so mean the same."""
    flag = typed.replace("_", "-")
    known = {name: _Use(name, row, False) for name, row in rows.items()}
    for name, row in rows.items():
        if row.takes == "switch" and name.startswith("--"):
            known[f"--no-{name[2:]}"] = _Use(name, row, True)
        elif name.endswith("*") and flag.startswith(name[:-1]):
            return _Use(flag, row, False)
    if flag in known:
        return known[flag]
    found = {name: use for name, use in known.items() if flag[1] == "-" and name.startswith(flag)}
    if len({(use.row, use.negated) for use in found.values()}) == 1:
        return next(iter(found.values()))
    if found:
        raise BadParameter(f"it could be {' or '.join(sorted(found))}.", param_hint=typed)
    close = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(flag, known, 1, 0.85))
    raise BadParameter(f"there is no such flag.{close}", param_hint=typed)


def _checked(use: _Use, values: Sequence[str]) -> _Use:
    takes = use.row.takes
    if takes == "switch" and not all(value.lower() in _TRUTH for value in values):
        raise BadParameter("it is true or false.", param_hint=use.flag)
    if takes in ("value", "list") and not values:
        raise BadParameter("it needs a value.", param_hint=use.flag)
    if takes in ("switch", "value") and len(values) > 1 and not use.row.repeats:
        raise BadParameter("it takes one value.", param_hint=use.flag)
    return use._replace(values=values)


def _apply(use: _Use, line: Line) -> None:
    try:
        for value in use.values or ["true"]:
            switch = use.row.takes == "switch"
            use.row.effect(
                line, use.flag, _TRUTH[value.lower()] != use.negated if switch else value
            )
    except (BadParameter, msgspec.ValidationError) as error:
        raise BadParameter(str(error), param_hint=use.flag) from error


def _read_environment(line: Line) -> None:
    for flag, ours, theirs in (
        ("--api-key", "MANYLORA_API_KEY", "VLLM_API_KEY"),
        ("--admin-api-key", "MANYLORA_ADMIN_API_KEY", "SGLANG_ADMIN_API_KEY"),
    ):
        key = os.environ.get(ours, os.environ.get(theirs) or None)  # ours is refused if empty
        if key is not None and flag not in line.given:
            line.add(flag, key)
    # vLLM too runs its resolvers only where adapters may change.
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        line.defaults.append("--open-admin")
        if folder := os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR"):
            line.add("--lora-dir", folder)
        if os.environ.get(hub := "VLLM_LORA_RESOLVER_HF_REPO_LIST"):
            do.warning("load those adapters by hub id")(line, hub, None)


def _note_differences(uses: list[_Use], ours: Collection[str], line: Line) -> None:
    """Of the rivals that have every flag on the line; in a mixture, of each that has one."""
    owners = [use.row.names().get(use.flag) for use in uses if use.flag not in ours]
    if known := [each for each in owners if each]:
        for rival in sorted(set.intersection(*known) or set.union(*known)):
            for unless, difference in DIFFERENCES[rival]:
                if line.given.isdisjoint(unless.split()):
                    line.notes.append(f"Unlike {rival}, {difference}")
