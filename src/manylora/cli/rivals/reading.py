"""Splits a command line or a config file into flags and their values, as the rivals read them.

The *rivals* are vLLM, SGLang and LoRAX. A flag's `Rule` says what it `takes`: a "switch" at most
true or false, a "value" one word, a "list" one or more, and "any" any number.
"""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from typer import BadParameter

from manylora.cli.rivals import effects
from manylora.cli.rivals.config_file import read_config
from manylora.cli.rivals.missing_flags import missing_flags
from manylora.cli.rivals.rule import Rule

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NEGATIONS = ("no", "disable", "skip")  # words that turn a flag's meaning around
_TYPO_SIMILARITY = 0.85


class FlagUse(NamedTuple):
    """One appearance of a flag."""

    flag: str  # its full name, without `--no-`
    rule: Rule
    negated: bool = False  # it was typed with `--no-`
    values: Sequence[str] = ()
    keys: Sequence[str] = ()  # for `--flag.a.b VALUE`: a and b


def read_line(words: Sequence[str], rules: Mapping[str, Rule]) -> list[FlagUse]:
    """The flags on a command line. A model that is given without a flag comes first, as MODEL."""
    end_of_flags = words.index("--") if "--" in words else len(words)
    positional, uses = _split_at_flags(words[:end_of_flags], rules)
    model_has_flag = any(use.rule.effect is effects.model or use.flag == "--config" for use in uses)
    checked = []
    for use in uses:
        count = _value_count(use, model_is_known=model_has_flag or bool(positional))
        left_over = use.values[count:]
        positional += left_over
        if left_over and len(positional) > 1:
            raise BadParameter("it has a value too many.", param_hint=use.flag)
        checked.append(_with_values(use, use.values[:count]))
    positional += words[end_of_flags + 1 :]

    model_flags = [use for use in checked if use.rule.effect is effects.model]
    if len(positional) + len(model_flags) > 1:
        raise BadParameter("the model is named twice, or a word belongs to no flag.")
    models = [FlagUse("MODEL", rules["--model"], values=[model]) for model in positional]
    return models + _join_keys(checked)


def read_file(path: str, rules: Mapping[str, Rule]) -> list[FlagUse]:
    """The flags in the YAML file of `--config`."""
    entries = read_config(path)
    try:
        uses = [_with_values(_look_up(flag, rules), values) for flag, values in entries]
        if any(use.flag == "--config" for use in uses):
            raise BadParameter("one file cannot name another.")
        return _join_keys(uses)
    except BadParameter as error:
        place = f"{path}: {error.param_hint}" if error.param_hint else path
        raise BadParameter(f"{place}: {error.message}", param_hint="--config") from error


def _split_at_flags(
    words: Sequence[str], rules: Mapping[str, Rule]
) -> tuple[list[str], list[FlagUse]]:
    """The words before the first flag, and each flag with all words up to the next as values."""
    positional: list[str] = []
    uses: list[FlagUse] = []
    following = positional  # where the next word goes if it is no flag
    for word in words:
        needs_value = bool(uses) and uses[-1].rule.takes != "switch" and not following
        is_long_flag = re.match(r"--\w", word)
        # Where a value is due, a word such as -k is that value, unless a flag has this name.
        is_short_flag = re.match(r"-[a-zA-Z]", word) and (word in rules or not needs_value)
        if not is_long_flag and not is_short_flag:
            following.append(word)
            continue
        if re.fullmatch(r"-O\d", word):  # vLLM's optimization level
            word = f"-O={word[2]}"
        flag, equals, value = word.partition("=")
        following = [value] if equals else []
        uses.append(_look_up(flag, rules)._replace(values=following))
    return positional, uses


def _value_count(use: FlagUse, model_is_known: bool) -> int:
    """How many of the words that follow a flag are its values.

    While the model is still to come, a list takes one word only, lest it swallow the model.
    """
    if use.rule.takes == "switch":
        return 1 if use.values and use.values[0].lower() in BOOLEANS else 0
    if use.rule.takes == "value" or not model_is_known:
        return 1
    return len(use.values)


def _with_values(use: FlagUse, values: Sequence[str]) -> FlagUse:
    """Give a flag its values, if they are what its rule takes.

    A flag whose rule `repeats` takes one value at a time on a line, but a list in a config file.
    """
    takes = use.rule.takes
    if takes == "switch" and not all(value.lower() in BOOLEANS for value in values):
        raise BadParameter("it is true or false.", param_hint=use.flag)
    if (takes in ("value", "list") or use.keys) and not values:
        raise BadParameter("it needs a value.", param_hint=use.flag)
    if takes in ("switch", "value") and len(values) > 1 and not use.rule.repeats:
        raise BadParameter("it takes one value.", param_hint=use.flag)
    return use._replace(values=values)


def _join_keys(uses: list[FlagUse]) -> list[FlagUse]:
    """Turn vLLM's `--flag.a 1 --flag.b 2` into one use whose value is `{"a": 1, "b": 2}`."""
    objects: dict[str, dict[str, Any]] = {}
    last_uses: dict[str, FlagUse] = {}
    for use in uses:
        if not use.keys:
            continue
        last_uses[use.flag] = use
        node = objects.setdefault(use.flag, {})
        for key in use.keys[:-1]:
            if not isinstance(node.get(key), dict):
                node[key] = {}
            node = node[key]
        node[use.keys[-1]] = use.values[0]
        with suppress(ValueError, RecursionError):  # what is not JSON stays text
            node[use.keys[-1]] = json.loads(use.values[0])
    joined = [use._replace(values=[json.dumps(objects[flag])]) for flag, use in last_uses.items()]
    return [use for use in uses if not use.keys] + joined


def _look_up(typed: str, rules: Mapping[str, Rule]) -> FlagUse:
    """Find a flag by its name, or else by the start of a name if that leaves one meaning."""
    name, *keys = typed.split(".")
    name = name.replace("_", "-")
    supported = _spellings(rules)
    missing = _spellings(missing_flags())
    use = (
        supported.get(name)
        or missing.get(name)
        or _by_wildcard(name, rules)
        # The many flags that we lack must not make the abbreviation of another one ambiguous.
        or _by_abbreviation(name, supported)
        or _by_abbreviation(name, missing)
    )
    if use is None:
        advice = _suggestion(name, [*supported, *missing])
        raise BadParameter(f"there is no such flag.{advice}", param_hint=typed)
    if keys and use.rule.takes == "switch":
        raise BadParameter(f"{use.flag} is a switch, and has no keys.", param_hint=typed)
    return use._replace(keys=keys)


def _spellings(rules: Mapping[str, Rule]) -> dict[str, FlagUse]:
    """Each flag by its name, and each switch also by its name with `--no-`."""
    spellings = {name: FlagUse(name, rule) for name, rule in rules.items()}
    for name, rule in rules.items():
        if rule.takes == "switch" and name.startswith("--"):
            spellings[f"--no-{name[2:]}"] = FlagUse(name, rule, negated=True)
    return spellings


def _by_wildcard(name: str, rules: Mapping[str, Rule]) -> FlagUse | None:
    """Find a rule that covers all flags with one prefix, as `--speculative-*` does."""
    for pattern, rule in rules.items():
        if pattern.endswith("*") and name.startswith(pattern[:-1]):
            return FlagUse(name, rule)
    return None


def _by_abbreviation(start: str, spellings: Mapping[str, FlagUse]) -> FlagUse | None:
    found = {name: use for name, use in spellings.items() if name.startswith(start)}
    if not found or not start.startswith("--"):
        return None
    meanings = {(use.rule, use.negated) for use in found.values()}
    if len(meanings) > 1:
        raise BadParameter(f"it could be {' or '.join(sorted(found))}.", param_hint=start)
    return next(iter(found.values()))


def _suggestion(name: str, known: Sequence[str]) -> str:
    """Name the flag that a typo is closest to, but never one of the opposite meaning."""

    def is_negative(flag: str) -> bool:
        return sum(word in _NEGATIONS for word in flag.split("-")) % 2 == 1

    candidates = [flag for flag in known if is_negative(flag) == is_negative(name)]
    closest = difflib.get_close_matches(name, candidates, 1, _TYPO_SIMILARITY)
    return f" Did you mean {closest[0]}?" if closest else ""
