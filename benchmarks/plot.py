"""Draw throughput against the number of adapters, from what suite.py wrote.

    python benchmarks/plot.py figures.json [more.json ...] [--output docs/throughput.svg]

Where files have the same row, the last one counts.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

ADAPTER_COLOR = "#1f6feb"
BASE_COLOR = "#57606a"


def adapter_count(row: dict[str, Any]) -> int:
    return row["report"]["workload"]["adapters"]


def tick_label(row: dict[str, Any]) -> str:
    """The number of adapters to draw from, and how many were drawn if that is fewer."""
    count = adapter_count(row)
    drawn = row["report"]["adapters_used"]
    if drawn < count:
        return f"{count:,}\n({drawn:,} drawn)"
    return f"{count:,}"


def draw(rows: dict[str, dict[str, Any]]) -> Figure:
    """Plot the rows that vary the number of adapters, with the base model's `batch` as a line."""
    sweep = [row for name, row in rows.items() if name.startswith(("sweep-", "adapters-"))]
    sweep.sort(key=adapter_count)
    counts = [adapter_count(row) for row in sweep]
    speeds = [row["value"] for row in sweep]
    base = rows["batch"]["value"]
    workload = rows["batch"]["report"]["workload"]
    engine = rows["batch"]["report"]["engine"]

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(base, color=BASE_COLOR, linestyle="--", label=f"base model alone: {base:,.0f}")
    axes.plot(
        counts, speeds, "o-", color=ADAPTER_COLOR, linewidth=2, label="every request on an adapter"
    )
    below = {"xytext": (0, -16), "textcoords": "offset points", "ha": "center", "fontsize": 8}
    for count, speed in zip(counts, speeds, strict=True):
        axes.annotate(f"{speed:,.0f}", (count, speed), color=ADAPTER_COLOR, **below)
    axes.set(xscale="log", ylim=(0, 1.1 * max(base, *speeds)), ylabel="output tokens/s")
    axes.set_xlabel("adapters that requests draw from (ranks 8 to 64, Zipf popularity)")
    axes.set_xticks(counts, [tick_label(row) for row in sweep])
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
    axes.set_title(
        f"{rows['batch']['shape']} shapes, {engine['dtype']}, {engine['device_name']}\n"
        f"{workload['requests']:,} requests, {workload['input_len']} tokens in, "
        f"{workload['output_len']} out, {workload['concurrency']} at a time",
        loc="left",
        fontsize=10,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", type=Path, nargs="+")
    default = Path(__file__).parents[1] / "docs" / "throughput.svg"
    parser.add_argument("--output", type=Path, default=default, help="an .svg or .png file")
    args = parser.parse_args()
    rows = {
        name: row
        for path in args.files
        for name, row in json.loads(path.read_text()).items()
        if "error" not in row
    }
    missing = {"batch", "adapters-1000"} - rows.keys()
    if missing:
        parser.error(f"the files hold no figure for {' or '.join(sorted(missing))}")
    # With no date and fixed ids, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "manylora"}):
        draw(rows).savefig(args.output, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
