"""Says in words what an adapter holds and will cost, for `manylora check`.

It has only the base's config, not its weights. So it cannot tell whether a parameter that was saved
whole differs from the base's, and states bounds and conditions instead.

`roles` sorts the adapter's tensors by what they are for. A whole parameter is either `copied`
(PEFT's `modules_to_save`) or `overwritten` (saved beside the LoRA, and taken to be the base's
here); `roles.whole` gives both. `roles.fixed` are saved parameters that no adapter can replace,
such as `A_log`. `ENDS` are the embedding and the LM head.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from manylora.adapters.canonical import Adapter, Lora
from manylora.adapters.formats.keys import ENDS
from manylora.adapters.formats.peft import outline
from manylora.adapters.formats.saved import SavedAdapter
from manylora.adapters.packing import Packing
from manylora.spec.model.names import ROUTED, ROUTER, in_text_model
from manylora.spec.pages import page_layout
from manylora.spec.pooling import TaskHead
from manylora.spec.settings import ITEM_BYTES, format_size

_LABELS_SHOWN = 8


def report(saved: SavedAdapter, text: Iterable[str], dtype: str) -> Iterator[tuple[str, str]]:
    """Yield pairs of a label and a line. Raises `AdapterError` where loading would.

    `text` has the names of the adapter's tokenizer and template files.
    """
    roles = saved.roles
    adapter = outline(saved, dtype)  # has the shapes that loading would give
    yield "Kind", _kind(adapter.task_head)
    for index, line in enumerate(_contents(saved, adapter, text)):
        yield "Holds" if index == 0 else "", line

    cost = _cost(adapter, saved, dtype)
    # Loading drops whatever equals the base's weights, so the true cost may be lower.
    may_equal_base = roles.copied or roles.whole("bias")
    yield "Costs", f"at most {cost}" if may_equal_base else cost

    # Loading refuses a changed projection. For activated LoRA, which must act like the base until
    # its invocation tokens, it refuses a changed embedding or head too.
    must_equal_base = []
    if any((path, "weight") in roles.overwritten for path in ENDS):
        cost_if_trained = _cost(outline(saved, dtype, assume_trained=True), saved, dtype)
        if cost_if_trained != cost:
            yield "", f"if the saved embedding or head was trained, at most {cost_if_trained}"
            if adapter.invocation:
                must_equal_base.append("embedding or head")
    if any(path in saved.sites.modules and path not in ENDS for path in roles.whole("weight")):
        must_equal_base.append("projections")
    if roles.fixed:
        must_equal_base.append(f"parameters such as {min(roles.fixed.values())!r:.200}")
    if must_equal_base:
        yield "Loads", f"yes, unless its saved {' or '.join(must_equal_base)} and the base's differ"
    else:
        yield "Loads", "yes"


def _kind(head: TaskHead | None) -> str:
    """What the adapter is for, in the words that /v1/adapters uses too, and then in detail."""
    if head is None:
        return "generate"
    if head.kind != "embed":
        labels = ", ".join(f"{label!r:.40}" for label in head.labels[:_LABELS_SHOWN])
        if len(head.labels) > _LABELS_SHOWN:
            labels += f" and {len(head.labels) - _LABELS_SHOWN} more"
        return f"{head.kind}: {head.activation} over {labels}"
    if not head.from_files:
        return "embed: pooled as by the base model"
    steps = [f"{head.pooling} pooling"]
    if head.outputs:
        steps.append(f"a dense layer to {head.outputs} values")
    if head.normalize:
        steps.append("normalized")
    if prompts := [name for name, text in head.prompts.items() if text]:
        steps.append(f"the prompts {prompts!r:.200}")
    return f"embed: {', '.join(steps)}"


def _cost(adapter: Adapter, saved: SavedAdapter, dtype: str) -> str:
    layout = page_layout(saved.model, saved.sites, ITEM_BYTES[dtype])
    pages = Packing(adapter, saved.sites, layout).footprint.pages
    size = format_size(pages * layout.page_bytes)
    tokens = layout.tokens_in(pages)
    return f"{size} in {dtype}: {pages} of the pool's pages, as much as {tokens} tokens of KV"


def _contents(saved: SavedAdapter, adapter: Adapter, text: Iterable[str]) -> Iterator[str]:
    roles = saved.roles
    yield from _lora_lines("DoRA" if adapter.gains else "LoRA", saved.loras())
    if roles.unused:
        yield f"{len(roles.unused)} unused tensors, of a tower or another module that is not run"
    if saved.config.residual:  # PiSSA or OLoRA, whose change to the base becomes more LoRA ranks
        yield f"unconverted {saved.config.residual}: twice that rank, and a slow first load"
    if adapter.invocation:
        yield f"activated by the tokens {list(adapter.invocation)}"
    for what, paths in (
        ("LoRA biases", roles.lora_biases),
        ("saved biases", roles.whole("bias")),
        ("saved weights", roles.whole("weight")),
        ("retrained tokens", roles.tokens),
    ):
        if paths:
            yield f"{what} of {_count_modules(paths)}"
    if adapter.vocab:
        yield f"a vocabulary of {adapter.vocab} tokens, where the base has {saved.model.vocab}"
    if text:
        yield f"its own {', '.join(text)}"


def _lora_lines(method: str, loras: Mapping[str, Lora]) -> Iterator[str]:
    """The ranks and scales, and the modules that have them."""
    ranks = {rank for lora in loras.values() for rank in lora.ranks or [lora.rank]}
    ranks.discard(0)  # of experts that the adapter leaves alone
    scales = {lora.scale for lora in loras.values()}
    yield f"{method} of rank {_range(ranks)} and scale {_range(scales)}"

    routed = [path for path in loras if ROUTED in path]
    tower = [path for path in loras if not in_text_model(path)]
    others = [path for path in loras if ROUTED not in path and in_text_model(path)]
    if others:
        yield f"on {_count_modules(others)}"
    if routed:
        experts = set()
        for path in routed:
            layer = path.rpartition(".")[0]
            experts |= {(layer, index) for index, rank in enumerate(loras[path].ranks) if rank}
        yield f"on {len(experts)} of the routed experts: {_count_modules(routed)}"
    if tower:
        yield f"on the vision tower and its projector: {_count_modules(tower)}"


def _range(values: Iterable[float]) -> str:
    least, *others = sorted(values)
    return f"{least:g} to {others[-1]:g}" if others else f"{least:g}"


def _count_modules(paths: Iterable[str]) -> str:
    """As in "k_proj x 3, lm_head"."""
    counts = Counter(map(_short_name, paths))
    return ", ".join(f"{name} x {n}" if n > 1 else name for name, n in sorted(counts.items()))


def _short_name(path: str) -> str:
    """The last part of a path, with the one before it where the last alone would mislead."""
    if path.endswith(ROUTER):
        return "router"
    parent, _, name = path.rpartition(".")
    owner = parent.rpartition(".")[2]
    if owner == "shared_experts" or name.isdigit():
        return f"{owner}.{name}"
    return name
