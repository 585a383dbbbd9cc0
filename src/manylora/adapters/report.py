"""What an adapter holds and will cost, in words, from its files and the base's config."""

from collections import Counter
from collections.abc import Iterable, Iterator

from manylora.adapters.canonical import Adapter
from manylora.adapters.formats.keys import ENDS
from manylora.adapters.formats.peft import outline
from manylora.adapters.formats.saved import SavedAdapter
from manylora.adapters.packing import Packing
from manylora.spec.names import ROUTED, ROUTER, TOWER
from manylora.spec.pages import PAGE_TOKENS, page_layout
from manylora.spec.settings import ITEM_BYTES, format_size


def report(saved: SavedAdapter, text: Iterable[str], dtype: str) -> Iterator[tuple[str, str]]:
    """Labelled lines. Raises `AdapterError` where converting or packing would."""
    model, adapter = saved.model, outline(saved, dtype)
    for index, line in enumerate(_holdings(saved, adapter, text)):
        yield "" if index else "Holds", line

    layout = page_layout(model, saved.sites, ITEM_BYTES[dtype])

    def cost(adapter: Adapter) -> str:
        pages = Packing(adapter, saved.sites, layout).footprint.pages
        size, tokens = format_size(pages * layout.page_bytes), pages * PAGE_TOKENS
        return f"{size} in {dtype}: {pages} of the pool's pages, as much as {tokens} tokens of KV"

    compared = saved.roles.copied or saved.roles.whole("bias")  # what equals the base's is dropped
    yield "Costs", f"at most {cost(adapter)}" if compared else cost(adapter)
    conditions = []
    if any((path, "weight") in saved.roles.overwritten for path in ENDS):
        most = cost(outline(saved, dtype, assume_trained=True))
        if most != cost(adapter):
            yield "", f"if the saved embedding or head was trained, at most {most}"
            if adapter.invocation:
                conditions.append("embedding or head")
    if saved.roles.whole("weight").keys() & (saved.sites.modules.keys() - set(ENDS)):
        conditions.append("projections")
    unless = f", unless its saved {' or '.join(conditions)} and the base's differ"
    yield "Loads", "yes" + unless * bool(conditions)


def _holdings(saved: SavedAdapter, adapter: Adapter, text: Iterable[str]) -> Iterator[str]:
    config, roles, loras = saved.config, saved.roles, saved.loras()
    ranks = _span(rank for x in loras.values() for rank in x.ranks or [len(x.a)] if rank)
    scales = _span(lora.scale for lora in loras.values())
    yield f"{'DoRA' if adapter.gains else 'LoRA'} of rank {ranks} and scale {scales}"
    if text_side := [p for p in loras if ROUTED not in p and not p.startswith(TOWER)]:
        yield f"on {_counted(text_side)}"
    if routed := {path: lora.ranks for path, lora in loras.items() if lora.ranks}:
        layers = ((path.rpartition(".")[0], ranks) for path, ranks in routed.items())
        touched = {(layer, i) for layer, ranks in layers for i, rank in enumerate(ranks) if rank}
        yield f"on {len(touched)} of the routed experts: {_counted(routed)}"
    if tower := [path for path in loras if path.startswith(TOWER)]:
        yield f"on the vision tower and its projector: {_counted(tower)}"
    if roles.unused:
        yield f"{len(roles.unused)} unused tensors of the vision tower, which is not served"
    if config.residual:
        yield f"unconverted {config.residual}: twice that rank, and a slow first load"
    if adapter.invocation:
        yield f"activated by the tokens {list(adapter.invocation)}"
    for what, paths in (
        ("LoRA biases", roles.lora_biases),
        ("saved biases", roles.whole("bias")),
        ("saved weights", roles.whole("weight")),
        ("retrained tokens", roles.tokens),
    ):
        if paths:
            yield f"{what} of {_counted(paths)}"
    if adapter.vocab:
        yield f"a vocabulary of {adapter.vocab} tokens, where the base has {saved.model.vocab}"
    if text:
        yield f"its own {', '.join(text)}"


def _span(values: Iterable[float]) -> str:
    least, *others = sorted(set(values))
    return f"{least:g} to {others[-1]:g}" if others else f"{least:g}"


def _kind(path: str) -> str:
    *_, owner, name = "", *path.split(".")
    if path.endswith(ROUTER):
        return "router"
    return f"{owner}.{name}" if owner == "shared_experts" or name.isdigit() else name


def _counted(paths: Iterable[str]) -> str:
    counts = Counter(map(_kind, paths))
    return ", ".join(f"{name} x {n}" if n > 1 else name for name, n in sorted(counts.items()))
