"""Turns a command line with the rivals' flags into one with only manylora's.

The *rivals* are vLLM, SGLang and LoRAX. Each flag has a `Rule`, whose *effect* adds manylora's
flags, notes or warnings to the `LaunchLine`. A `FlagUse` is one appearance of a flag.
"""

import os
from collections.abc import Collection, Mapping, Sequence

import msgspec
from typer import BadParameter

from manylora.cli.rivals import effects
from manylora.cli.rivals.launch_line import LaunchLine
from manylora.cli.rivals.reading import BOOLEANS, FlagUse, read_file, read_line
from manylora.cli.rivals.rule import Effect, Rule
from manylora.cli.rivals.table import DIFFERENCES, TABLE

# Flags apply in their order on the line, so that the last one wins. But some effects read what
# others have added, so these go before all others (-1) or after them (1).
_ORDER: dict[Effect, int] = {
    effects.model: -1,
    effects.priority_scheduling: -1,
    effects.expert_parallel_size: 1,
    effects.attention_dp_size: 1,
}


def translate(words: Sequence[str], ours: Mapping[str, Rule]) -> LaunchLine:
    """Translate a command line, or raise `BadParameter`. `ours` has the rules of our own flags."""
    rules = {**ours, **{name: rule for rule in TABLE for name in rule.names()}}
    uses = _with_config_files(read_line(words, rules), rules)
    line = LaunchLine(given={use.flag for use in uses})
    for use in sorted(uses, key=lambda use: _ORDER.get(use.rule.effect, 0)):
        _apply(use, line)
    _read_environment(line)
    _note_differences(uses, ours, line)
    _warn_of_expert_parallel_replicas(line)
    line.notes = list(dict.fromkeys(line.notes))
    line.warnings = list(dict.fromkeys(line.warnings))
    return line


def _with_config_files(uses: list[FlagUse], rules: Mapping[str, Rule]) -> list[FlagUse]:
    """Put the flags of each `--config` file before the line's, so that the line wins.

    The values of a list would add up, so a list on the line replaces the file's.
    """
    lists = [use.rule for use in uses if use.rule.takes == "list" or use.rule.repeats]
    for path in [use.values[0] for use in uses if use.flag == "--config"]:
        from_file = [use for use in read_file(path, rules) if use.rule not in lists]
        uses = from_file + uses
    return uses


def _apply(use: FlagUse, line: LaunchLine) -> None:
    try:
        # A flag without a value counts as "true", and `negated` means that it began with --no-.
        for text in use.values or ["true"]:
            if use.rule.takes == "switch":
                on = BOOLEANS[text.lower()] != use.negated
                use.rule.effect(line, use.flag, on)
            else:
                use.rule.effect(line, use.flag, text)
    except (BadParameter, msgspec.ValidationError) as error:
        raise BadParameter(str(error), param_hint=use.flag) from error


def _read_environment(line: LaunchLine) -> None:
    """Add the flags that our environment variables, or the rivals', stand for."""
    for flag, ours, theirs in (
        ("--api-key", "MANYLORA_API_KEY", "VLLM_API_KEY"),
        ("--admin-api-key", "MANYLORA_ADMIN_API_KEY", "SGLANG_ADMIN_API_KEY"),
    ):
        # A rival's empty variable means no key. Our own is passed on, and refused for being empty.
        key = os.environ.get(ours, os.environ.get(theirs) or None)
        if key is not None and flag not in line.given:
            line.add(flag, key)

    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() not in ("1", "true"):
        return  # vLLM too runs its LoRA resolvers only where adapters may change
    line.defaults.append("--open-admin")
    folder = os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR")
    if folder:
        line.add("--lora-dir", folder)
    if os.environ.get("VLLM_LORA_RESOLVER_HF_REPO_LIST"):
        line.warnings.append(
            "VLLM_LORA_RESOLVER_HF_REPO_LIST has no effect: load those adapters by hub id"
        )


def _note_differences(uses: list[FlagUse], ours: Collection[str], line: LaunchLine) -> None:
    """Note how we differ from the rival that the line was written for.

    That is each rival that has all of the line's foreign flags, or else each that has one. A note
    is left out if the line has one of the flags in its `unless`.
    """
    owners = [use.rule.names().get(use.flag, set()) for use in uses if use.flag not in ours]
    owners = [rivals for rivals in owners if rivals]
    if not owners:
        return
    for rival in sorted(set.intersection(*owners) or set.union(*owners)):
        for unless, difference in DIFFERENCES[rival]:
            if line.given.isdisjoint(unless.split()):
                line.notes.append(f"Unlike {rival}, {difference}")


def _warn_of_expert_parallel_replicas(line: LaunchLine) -> None:
    """vLLM spreads the experts over its data-parallel ranks, but each of our replicas has all."""
    has_replicas = line.values("--dp")[-1:] not in ([], ["1"])
    spreads_experts = "--enable-expert-parallel" in line.flags
    if has_replicas and spreads_experts and "--enable-dp-attention" not in line.flags:
        line.warnings.append(
            "Each replica of --dp holds all experts. To spread them over all GPUs as vLLM does, "
            "add --enable-dp-attention and give --tp as the number of all GPUs"
        )
