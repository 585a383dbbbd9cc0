"""The flags of every command that starts an engine."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, BadParameter, Option

from manylora.cli.flags import flags_of, json_object, size, with_flags
from manylora.cli.torchrun import join_torchrun
from manylora.spec.options import Quotas, TextOptions
from manylora.spec.settings import Settings

LoraDirs = Annotated[
    list[Path] | None,
    Option(metavar="DIR", help="Each subfolder is an adapter, read on first use. Repeatable."),
]


class Launch(msgspec.Struct, frozen=True):
    settings: Settings
    adapters: dict[str, str]
    names: list[str]
    pinned: frozenset[str]


class Item(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `--lora` takes as JSON."""

    name: str
    path: str
    pinned: bool = False


_settings = flags_of(
    Settings,
    without=("torchrun", "emulate_rounding"),
    model=Argument(metavar="MODEL", help="The base model: a folder or a hub id."),
    device=Option(metavar="NAME", help="auto, any torch device, or a list with one a rank."),
    dtype=Option(metavar="NAME", help="auto, float32, bfloat16 or float16."),
    max_model_len=Option(metavar="N", help="Most tokens in a prompt and its answer."),
    max_num_seqs=Option(metavar="N", help="Most sequences that run at once."),
    max_num_batched_tokens=Option(metavar="N", help="Most tokens in one step."),
    pool_size=Option(metavar="SIZE", parser=size, help="Memory for KV and adapters, like 8GiB."),
    host_cache=Option(metavar="SIZE", parser=size, help="Host memory for adapters."),
    load_format=Option(metavar="NAME", help="auto, or dummy for random weights."),
    quantization=Option(metavar="NAME", help="fp8 converts a 16-bit model as it loads."),
    kv_cache_dtype=Option(metavar="NAME", help="auto or fp8."),
    tp=Option(metavar="N", help="Devices to divide the model over."),
    dp=Option(metavar="N", help="Copies of the model."),
    enable_expert_parallel=Option(help="Each device of --tp holds whole experts."),
    enable_dp_attention=Option(help="--dp divides --tp into groups with their own KV."),
    memory_fraction=Option(metavar="F", help="The share of each GPU's memory to use."),
)


@with_flags("settings", _settings)
def _launch(
    lora: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="An adapter: a folder, a hub id or s3://. Repeatable."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="What requests call the base model, if not MODEL. Repeatable."),
    ] = None,
    *,
    settings: Settings,
) -> Launch:
    names = list(dict.fromkeys(served_model_name or [settings.model]))
    if not all(names):
        raise BadParameter("the model's name is empty.")
    adapters: dict[str, str] = {}
    items = list(dict.fromkeys(map(_item, lora or [])))
    for item in items:
        if item.name in adapters or item.name in names:
            raise BadParameter(f"the name {item.name!r} is taken already.", param_hint="--lora")
        adapters[item.name] = item.path
    settings = join_torchrun(settings)
    return Launch(settings, adapters, names, frozenset(item.name for item in items if item.pinned))


def _item(text: str) -> Item:
    name, _, path = text.partition("=")
    item = msgspec.convert(json_object(text), Item) if text.startswith("{") else Item(name, path)
    if not item.name or not item.path:
        raise BadParameter(f"{text!r} is not like NAME=PATH.", param_hint="--lora")
    return item


def _template(text: str) -> str:
    def is_jinja(text: str) -> bool:
        return "{{" in text or "{%" in text

    if is_jinja(text):
        return text
    try:
        template = Path(text).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise BadParameter(f"it is neither a Jinja template nor a UTF-8 file: {error}.") from error
    if not is_jinja(template):
        raise BadParameter(f"{text} holds no Jinja template.")
    return template


_text = flags_of(
    TextOptions,
    tokenizer=Option(metavar="PATH", help="A folder or a hub id, if not the model's."),
    chat_template=Option(metavar="FILE", parser=_template, help="In place of the model's."),
    tool_format=Option(metavar="NAME", help="auto, hermes, llama3 or mistral."),
    reasoning=Option(metavar="NAME", help="auto, think or none."),
    image_hosts=Option("--image-host", metavar="HOST", help="Images may come from it. Repeatable."),
)
_SIZES = {
    f"max_{what}_size": Option(parser=size, hidden=True)
    for what in ("body", "upload", "image", "fetch")
}

#: Each stands for a command's parameter: `launch: Launch`, `text: TextOptions`, `quotas: Quotas`.
with_launch_flags = with_flags("launch", _launch)
with_text_flags = with_flags("text", _text)
with_quota_flags = with_flags("quotas", flags_of(Quotas, **_SIZES))
