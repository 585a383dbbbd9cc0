"""Draws each row's lead: how many times faster manylora is than vLLM."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.plot import ADAPTER_COLOR, BASE_COLOR
from benchmarks.versus.results import Pair, Run, adapters_against_none, pairs, title
from manylora.spec.errors import ManyloraError

LOSS_COLOR = "#cf222e"


def save_plot(runs: list[Run], path: Path) -> None:
    found = pairs(runs)
    compared = [pair for pair in found if pair.lead is not None]
    if across := adapters_against_none(found):
        compared.append(across)
    if not compared:
        raise ManyloraError("no row has run on both sides, so there is nothing to plot.")
    # With no date and fixed ids, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "manylora"}):
        _draw(compared).savefig(path, dpi=150, metadata={"Date": None})


def _draw(compared: list[Pair]) -> Figure:
    compared = sorted(compared, key=lambda pair: pair.lead)
    leads = [pair.lead for pair in compared]
    colors = [ADAPTER_COLOR if lead >= 1 else LOSS_COLOR for lead in leads]

    figure = Figure(figsize=(7.5, 1.2 + 0.27 * len(compared)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([pair.row for pair in compared], leads, color=colors, height=0.7)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, [_label(pair) for pair in compared], padding=4, fontsize=8, bbox=backing)
    axes.axvline(1, color=BASE_COLOR, linestyle="--", linewidth=1)
    axes.set_xlim(0, 1.6 * max(*leads, 1))  # with room for the labels
    axes.margins(y=0.02)
    axes.set_xlabel("manylora's speed over vLLM's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title(compared), loc="left", fontsize=10)
    return figure


def _label(pair: Pair) -> str:
    ours, theirs = pair.ours, pair.theirs
    label = f"{pair.lead:.2f}   {ours.value:,.0f} against {theirs.value:,.0f} {ours.unit}"
    return f"{label} (two machines)" if pair.on_two_machines else label
