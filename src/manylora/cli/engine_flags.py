"""The flags of every command that starts an engine: the model, its settings and its adapters."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, BadParameter, Option

from manylora.cli.flags import flags_of, json_object, size, with_flags
from manylora.cli.torchrun import join_torchrun
from manylora.spec.settings import INTERNAL_SETTINGS, Settings

LoraDirs = Annotated[
    list[Path] | None,
    Option(metavar="DIR", help="Each subfolder is an adapter, read on first use. Repeatable."),
]


class EngineArgs(msgspec.Struct, frozen=True):
    """What these flags have said."""

    settings: Settings
    adapters: dict[str, str]  # the source of each adapter to load at the start, by name
    names: list[str]  # what requests may call the base model
    pinned: frozenset[str]  # the adapters that stay on the device


class LoraFlag(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One value of `--lora`. These are also the keys of its JSON form."""

    name: str
    path: str
    pinned: bool = False


_read_settings = flags_of(
    Settings,
    without=INTERNAL_SETTINGS,
    model=Argument(metavar="MODEL", help="The base model: a folder or a hub id."),
    device=Option(
        metavar="NAME",
        help="A torch device such as cuda or cpu, or a list with one for each rank. auto takes a "
        "GPU if one works.",
    ),
    dtype=Option(metavar="NAME", help="auto, float32, bfloat16 or float16."),
    max_model_len=Option(
        metavar="N",
        help="Most tokens in a prompt and its answer.",
        show_default="the model's, or what fits",
    ),
    max_num_seqs=Option(
        metavar="N", help="Most sequences that run at once.", show_default="256 on a GPU, else 64"
    ),
    max_num_batched_tokens=Option(
        metavar="N", help="Most tokens in one step.", show_default="2048 on a GPU, else 512"
    ),
    pool_size=Option(
        metavar="SIZE",
        parser=size,
        help="Memory for KV and adapters on each device, like 8GiB.",
        show_default="what the GPU has left; else a quarter of the free memory, up to 8GiB",
    ),
    host_cache=Option(
        metavar="SIZE",
        parser=size,
        help="Host memory for adapters, and for --host-prefixes.",
        show_default="half of the free memory",
    ),
    load_format=Option(metavar="NAME", help="auto, or dummy for random weights."),
    model_impl=Option(
        metavar="NAME", help="auto, or transformers to run any decoder through that library's code."
    ),
    quantization=Option(metavar="NAME", help="fp8 converts a 16-bit model as it loads."),
    kv_cache_dtype=Option(metavar="NAME", help="auto, or fp8 to keep KV in 8 bits."),
    tp=Option(metavar="N", help="Devices to divide the model over."),
    dp=Option(metavar="N", help="Copies of the model."),
    enable_expert_parallel=Option(help="Each device of --tp holds whole experts."),
    enable_dp_attention=Option(help="--dp divides --tp into groups with their own KV."),
    memory_fraction=Option(metavar="F", help="The share of each GPU's memory to use."),
    pool_tokens=Option(metavar="N", help="The pool's size in tokens, unless --pool-size is given."),
    prefix_caching=Option(help="Reuse the KV of prompts that start alike."),
    return_routed_experts=Option(help="Replies hold the experts that each token was routed to."),
    deterministic=Option(help="The same bits for a request, whatever else runs."),
    host_prefixes=Option(help="Keep prefixes that leave the device in the host cache."),
    graphs=Option(help="Replay steps as CUDA graphs."),
    speculation=Option(
        metavar="NAME", help="auto checks guessed tokens where that is faster; off never does."
    ),
    seed=Option(
        metavar="N", help="Requests without a seed draw theirs from it.", show_default="random"
    ),
    logprobs_mode=Option(
        metavar="NAME",
        help="raw_logprobs are the model's own. processed_logprobs are under the distribution that "
        "was sampled.",
    ),
)


@with_flags("settings", _read_settings)
def _read_engine_args(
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
) -> EngineArgs:
    names = list(dict.fromkeys(served_model_name or [settings.model]))
    if not all(names):
        raise BadParameter("the model's name is empty.")
    loras = dict.fromkeys(_parse_lora(text) for text in lora or [])  # an exact repeat is no error
    adapters: dict[str, str] = {}
    for each in loras:
        if each.name in adapters or each.name in names:
            raise BadParameter(f"the name {each.name!r} is taken already.", param_hint="--lora")
        adapters[each.name] = each.path
    pinned = frozenset(each.name for each in loras if each.pinned)
    # On torchrun's ranks other than 0, `join_torchrun` runs that rank and never returns.
    return EngineArgs(join_torchrun(settings), adapters, names, pinned)


def _parse_lora(text: str) -> LoraFlag:
    if text.startswith("{"):
        lora = msgspec.convert(json_object(text), LoraFlag)
    else:
        name, _, path = text.partition("=")
        lora = LoraFlag(name, path)
    if not lora.name or not lora.path:
        raise BadParameter(f"{text!r} is not like NAME=PATH.", param_hint="--lora")
    return lora


#: A decorator that gives a command these flags in place of its parameter `engine: EngineArgs`.
with_engine_flags = with_flags("engine", _read_engine_args)
