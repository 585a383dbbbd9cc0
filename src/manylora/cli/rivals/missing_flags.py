"""Rules for the rivals' flags that manylora has nothing like, from `missing_flags.toml`.

The *rivals* are SGLang, vLLM and LoRAX. The file sorts their flags into groups, each with a reason
and an action: refuse the flag, warn of it, or only note it in the log.
"""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from typer import BadParameter

from manylora.cli.rivals.effects import no_effect, warning
from manylora.cli.rivals.launch_line import LaunchLine
from manylora.cli.rivals.rule import Effect, Rule, Takes

_RIVALS = ("SGLang", "vLLM", "LoRAX")


@cache
def missing_flags() -> dict[str, Rule]:
    """Each such flag's rule, by its name as it is typed."""
    text = files(__package__).joinpath("missing_flags.toml").read_text("utf-8")
    rules: dict[str, Rule] = {}
    for group in tomllib.loads(text)["group"]:
        rivals_of: dict[str, list[str]] = {}
        for rival in _RIVALS:
            for entry in group.get(rival, "").split():
                rivals_of.setdefault(entry, []).append(rival)
        for entry, rivals in rivals_of.items():
            rule = _rule(entry, rivals, group)
            rules |= dict.fromkeys(rule.names(), rule)
    return rules


def _rule(entry: str, rivals: list[str], group: dict[str, Any]) -> Rule:
    """The rule for `name` (a switch), `name=` (takes values) or `name=a|b` (a and b may pass)."""
    name, equals, harmless = entry.partition("=")
    takes: Takes = "any" if equals else "switch"
    if group["action"] == "refuse":
        effect = _refusal(rivals, group["reason"], harmless.split("|") if harmless else [])
    elif group["action"] == "warn":
        effect = warning(group["reason"])
    else:
        effect = no_effect(group["reason"])
    names: dict[str, Any] = {rival.lower(): name for rival in rivals}
    return Rule(takes, effect, **names)


def _refusal(rivals: list[str], reason: str, harmless: Sequence[str]) -> Effect:
    """Stop the launch, unless a switch is turned off or the value is one of `harmless`."""

    def effect(line: LaunchLine, flag: str, value: object) -> None:
        if value is False or value in harmless:
            line.notes.append(f"{flag} has no effect with this value")
            return
        message = f"it is a flag of {' and '.join(rivals)} that manylora lacks"
        if harmless:
            message += f", except as {' or '.join(harmless)}"
        raise BadParameter(f"{message}: {reason}.")

    return effect
