"""What a rival's flag can do to the translated line. `table.py` gives each flag one of these.

The *rivals* are vLLM, SGLang and LoRAX. An `Effect` is called with the line, which collects
manylora's own flags, and with the rival's flag and its value.

The first functions make an `Effect` from their arguments. The later ones are effects themselves.
"""

import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import msgspec
from typer import BadParameter

from manylora.cli.engine_flags import LoraFlag
from manylora.cli.flags import json_object, one_of
from manylora.cli.rivals.launch_line import LaunchLine
from manylora.cli.rivals.rule import Effect
from manylora.frontend.structured.format_base import Format

# The flag that names the model shows which rival's default port the clients expect.
_PORTS = {"--model-path": 30000, "--model-id": 3000}


def count(text: str) -> int:
    """Read a number as vLLM does: 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?)([kmgtKMGT])|\d{1,18}", text.strip())
    if not match:
        raise BadParameter(f"{text!r} is not a count, such as 4096, 32k or 32K.")
    number, unit = match.groups()
    if not unit:
        return int(text)
    base = 1024 if unit.isupper() else 1000
    power = 1 + "kmgt".index(unit.lower())
    return int(Decimal(number) * base**power)


def to(ours: str, read: Callable[[str], object] = str) -> Effect:
    """Give the value to our flag `ours`, after `read` has converted it."""
    return lambda line, _, value: line.add(ours, read(value))


def turns_on(ours: str) -> Effect:
    return lambda line, _, on: line.switch(ours, on)


def turns_off(ours: str) -> Effect:
    return lambda line, _, on: line.switch(ours, not on)


def to_variable(name: str) -> Effect:
    """Set an environment variable to the value."""
    return lambda line, _, value: line.environment.update({name: value})


def choice(table: dict[str, str]) -> Effect:
    """Add the flag that `table` has for the value, and refuse any other value.

    A key lists the values that mean the same, with spaces between them. An empty flag accepts its
    values and adds nothing.
    """
    flags = {value: flag for values, flag in table.items() for value in values.split()}

    def effect(line: LaunchLine, _: str, value: str) -> None:
        flag = flags[one_of(list(flags), value.lower())]
        if flag:
            line.flags.append(flag)

    return effect


def format_name(flag: str, formats: Mapping[str, Format]) -> Effect:
    """Translate the name of a rival's parser into that of our format of calls or reasoning."""
    table = {" ".join(each.rival_names): f"{flag}={name}" for name, each in formats.items()}
    return choice({"auto": f"{flag}=auto"} | table)


def no_effect(why: str) -> Effect:
    """Do nothing, and say so in a note in the log."""
    return lambda line, flag, _: line.notes.append(f"{flag} has no effect: {why}")


def warning(why: str) -> Effect:
    """Do nothing, and say so in a warning."""
    return lambda line, flag, _: line.warnings.append(f"{flag} has no effect: {why}")


def refused(why: str, *unless: object) -> Effect:
    """Stop the launch, unless a switch is turned off or the value is one of `unless`."""

    def effect(line: LaunchLine, flag: str, value: object) -> None:
        if value is not False and value not in unless:
            raise BadParameter(f"{why}.")

    return effect


def differs(effect: Effect, how: str) -> Effect:
    """Have `effect`, and note in the log how its meaning differs from the rival's."""

    def noted(line: LaunchLine, flag: str, value: object) -> None:
        effect(line, flag, value)
        line.notes.append(f"{flag} {how}")

    return noted


def model(line: LaunchLine, flag: str, value: str) -> None:
    """Set the model, and default to the port of the rival whose flag has named it."""
    line.model = value
    if flag in _PORTS:
        line.defaults.append(f"--port={_PORTS[flag]}")


def revision(line: LaunchLine, flag: str, value: str) -> None:
    """Load MODEL@REVISION, and serve it under the name MODEL."""
    if line.model is None or os.path.isdir(os.path.expanduser(line.model)):
        no_effect("the model is a folder")(line, flag, value)
        return
    repository, _, earlier_revision = line.model.partition("@")
    if "--served-model-name" not in line.given and not earlier_revision:
        line.add("--served-model-name", repository)
    line.model = f"{repository}@{value}"


def hf_token(line: LaunchLine, _: str, value: str) -> None:
    """Set the hub's token. Without a value the flag asks for the stored one, the default."""
    if value != "true":
        line.environment["HF_TOKEN"] = value


def adapter(line: LaunchLine, _: str, text: str) -> None:
    """Load an adapter that is given as JSON, as NAME=PATH, or as a path that is also its name."""
    if text.startswith("{"):
        fields = {key.removeprefix("lora_"): value for key, value in json_object(text).items()}
        for key in ("base_model_name", "is_3d_lora_weight"):  # the adapter's files say both
            fields.pop(key, None)
        line.add("--lora", _json(msgspec.convert(fields, LoraFlag)))
    elif "=" in text:
        line.add("--lora", text)
    else:
        line.add("--lora", f"{text}={text}")


def adapter_id(line: LaunchLine, flag: str, text: str) -> None:
    """Load one of LoRAX's adapters, whose name is its source even if that holds a `=`.

    `--preloaded-adapter-ids` only loads it, and `--adapter-id` makes it the default adapter too.
    """
    if text:
        line.add("--lora", _json(LoraFlag(text, text)))
        if flag == "--adapter-id":
            line.add("--default-adapter", text)


def context_length(line: LaunchLine, _: str, value: str) -> None:
    if value not in ("auto", "-1"):  # both ask for what fits, which is our default
        line.add("--max-model-len", count(value))


def max_total_tokens(line: LaunchLine, _: str, value: str) -> None:
    """To LoRAX this flag is the longest sequence, and to SGLang the size of the KV cache."""
    is_lorax = "--model-id" in line.given
    line.add("--max-model-len" if is_lorax else "--pool-tokens", count(value))


def step_tokens(line: LaunchLine, flag: str, value: str) -> None:
    """Set the token budget of a step. SGLang has two such flags, and the smaller one holds."""
    if value == "-1":
        no_effect("long prompts always take several steps")(line, flag, value)
        return
    budgets = [value]
    if {"--chunked-prefill-size", "--max-prefill-tokens"} <= line.given:
        budgets += line.values("--max-num-batched-tokens")
    line.add("--max-num-batched-tokens", min(map(count, budgets)))


def expert_parallel_size(line: LaunchLine, _: str, value: str) -> None:
    """Turn a size into our switch, which spreads the experts over all ranks of --tp or none."""
    if count(value) == 1:
        return
    if line.values("--tp")[-1:] != [value]:  # the last --tp is the one that counts
        raise BadParameter("it must be 1, or equal to --tp.")
    line.switch("--enable-expert-parallel", True)


def attention_dp_size(line: LaunchLine, _: str, value: str) -> None:
    """Divide the ranks of --tp into this many attention groups."""
    if count(value) == 1:
        return
    has_replicas = line.values("--dp")[-1:] not in ([], ["1"])  # the last --dp counts, if any
    if has_replicas:
        raise BadParameter("replicas cannot be combined with data-parallel attention.")
    line.add("--dp", count(value))
    line.switch("--enable-dp-attention", True)


def concurrent_requests(line: LaunchLine, _: str, value: str) -> None:
    """LoRAX has one limit on open requests. We limit the running and the waiting ones apart."""
    line.add("--max-num-seqs", count(value))
    line.add("--max-queued", count(value))


def media_limits(line: LaunchLine, flag: str, text: str) -> None:
    """Turn a limit for each kind of media into our one limit on pictures and videos together.

    The value is `{"image": 2, "video": {"count": 1}}`, or in its older form `image=2,video=1`.
    """
    limits: dict[str, Any] = {}
    if text.lstrip().startswith("{"):
        limits = json_object(text)
    else:
        for item in text.split(","):
            kind, _, number = item.partition("=")
            limits[kind.strip()] = number
    counts = {}
    for kind, limit in limits.items():
        one_of(("image", "video", "audio"), kind)  # no model of ours takes audio in any case
        most = limit.get("count") if isinstance(limit, dict) else limit
        if most is not None:
            counts[kind] = count(str(most))

    if counts.get("video") == 0:
        line.add("--max-frames", 0)
    if "image" in counts:
        line.add("--max-images", counts["image"] + counts.get("video", 0))
    line.notes.append(f"{flag} is kept as --max-images, which counts pictures and videos together")


def text_only(line: LaunchLine, flag: str, on: bool) -> None:
    if on:
        line.add("--max-images", 0)
        line.notes.append(f"{flag} refuses images, but a vision tower is still loaded")


def generation_config(line: LaunchLine, _: str, value: str) -> None:
    """Set default sampling values, which are named as in generation_config.json."""
    fields = json_object(value)
    if "max_new_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_new_tokens")
        line.warnings.append("max_new_tokens is a default, and a request may ask for more")
    line.add("--default-sampling", _json(fields))


def priority_scheduling(line: LaunchLine, _: str, on: bool) -> None:
    """In SGLang high values go first, unless `low_values_first` says otherwise."""
    if on:
        line.defaults.append("--priority=high_first")


def low_values_first(line: LaunchLine, flag: str, on: bool) -> None:
    if on and "--priority=high_first" in line.defaults:
        line.add("--priority", "low_first")
    elif on:
        no_effect("it needs --enable-priority-scheduling")(line, flag, on)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
