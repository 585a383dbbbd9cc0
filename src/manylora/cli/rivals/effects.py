"""What a rival's flag can do to the line. A switch's value is a bool, and any other is text."""

import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec
from typer import BadParameter

from manylora.cli.engine_flags import LoraFlag
from manylora.cli.flags import json_object, one_of
from manylora.cli.rivals.line import Line

Effect = Callable[[Line, str, Any], None]  # the line, the flag's name, and one of its values


def to(ours: str, read: Callable[[str], object] = str) -> Effect:
    return lambda line, _, value: line.add(ours, read(value))


def turns_on(ours: str) -> Effect:
    return lambda line, _, on: line.switch(ours, on)


def turns_off(ours: str) -> Effect:
    return lambda line, _, on: line.switch(ours, not on)


def choice(table: dict[str, str]) -> Effect:
    """`table` has our flag for each group of values. Any other value is refused."""
    flags = {value: flag for values, flag in table.items() for value in values.split()}
    return lambda line, _, value: line.flags.extend(flags[one_of([*flags], value.lower())].split())


def no_effect(why: str) -> Effect:
    return lambda line, flag, _: line.notes.append(f"{flag} has no effect: {why}")


def warning(why: str) -> Effect:
    return lambda line, flag, _: line.warnings.append(f"{flag} has no effect: {why}")


def refused(why: str, *unless: object) -> Effect:
    def effect(line: Line, flag: str, value: object) -> None:
        if value is not False and value not in unless:
            raise BadParameter(f"{why}.")

    return effect


def differs(effect: Effect, how: str) -> Effect:
    def noted(line: Line, flag: str, value: object) -> None:
        effect(line, flag, value)
        line.notes.append(f"{flag} {how}")

    return noted


def count(text: str) -> int:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?)([kmgtKMGT])|\d{1,18}", text.strip())):
        raise BadParameter(f"{text!r} is not a count, such as 4096, 32k or 32K.")
    if not (unit := match[2]):
        return int(text)
    return int(Decimal(match[1]) * (1024 if unit.isupper() else 1000) ** "_kmgt".find(unit.lower()))


def model(line: Line, flag: str, value: str) -> None:
    line.model = value
    if port := {"--model-path": 30000, "--model-id": 3000}.get(flag):
        line.defaults.append(f"--port={port}")


def revision(line: Line, flag: str, value: str) -> None:
    if line.model is None or os.path.isdir(os.path.expanduser(line.model)):
        no_effect("the model is a folder")(line, flag, value)
    else:
        if "--served-model-name" not in line.given and "@" not in line.model:
            line.add("--served-model-name", line.model)
        line.model = f"{line.model.partition('@')[0]}@{value}"


def download_dir(line: Line, _: str, value: str) -> None:
    line.environment["HF_HUB_CACHE"] = value


def adapter(line: Line, flag: str, text: str) -> None:
    if text.startswith("{"):
        fields = {key.removeprefix("lora_"): value for key, value in json_object(text).items()}
        for key in ("base_model_name", "is_3d_lora_weight"):  # the adapter's files say both
            fields.pop(key, None)
        line.add("--lora", msgspec.json.encode(msgspec.convert(fields, LoraFlag)).decode())
    else:
        line.add("--lora", text if "=" in text else f"{text}={text}")


def adapter_id(line: Line, flag: str, text: str) -> None:
    if text:
        line.add("--lora", msgspec.json.encode(LoraFlag(text, text)).decode())
        if flag == "--adapter-id":
            line.add("--default-adapter", text)


def context(line: Line, _: str, value: str) -> None:
    if value not in ("auto", "-1"):
        line.add("--max-model-len", count(value))


def total_tokens(line: Line, _: str, value: str) -> None:
    line.add("--max-model-len" if "--model-id" in line.given else "--pool-tokens", count(value))


def step_tokens(line: Line, flag: str, value: str) -> None:
    """Of two budgets, the smaller holds."""
    if value == "-1":
        no_effect("long prompts always take several steps")(line, flag, value)
    else:
        both = {"--chunked-prefill-size", "--max-prefill-tokens"} <= line.given
        earlier = line.values("--max-num-batched-tokens") if both else []
        line.add("--max-num-batched-tokens", min(map(count, [value, *earlier])))


def expert_ranks(line: Line, _: str, value: str) -> None:
    if count(value) != 1:
        if [value] != line.values("--tp")[-1:]:
            raise BadParameter("it must be 1, or equal to --tp.")
        line.switch("--enable-expert-parallel", True)


def concurrent_requests(line: Line, _: str, value: str) -> None:
    line.add("--max-num-seqs", count(value))
    line.add("--max-queued", count(value))


def generation_config(line: Line, _: str, value: str) -> None:
    fields = json_object(value)
    if "max_new_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_new_tokens")
        line.warnings.append("max_new_tokens is a default, and a request may ask for more")
    line.add("--default-sampling", msgspec.json.encode(fields).decode())


def priority(line: Line, _: str, on: bool) -> None:
    if on:
        line.defaults.append("--priority=high_first")


def low_values_first(line: Line, flag: str, on: bool) -> None:
    if on and "--priority=high_first" in line.defaults:
        line.add("--priority", "low_first")
    elif on:
        no_effect("it needs --enable-priority-scheduling")(line, flag, on)
