"""The JSON file that every run is added to, and the table that is made from it.

A *run* is one row measured once on one side. The table *pairs* manylora's latest run of a row with
vLLM's best one on that machine. A file's runs are all from one kind of device and of one scale.
"""

import uuid
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.versus.rows import ROWS, Row
from manylora.bench.report import Report
from manylora.spec.errors import ManyloraError

RATE = "tokens/s"
TIME = "ms"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Run(msgspec.Struct, kw_only=True):
    row: str
    shape: str
    side: str
    version: str
    value: float
    unit: str
    ceiling: float | None = None  # the tokens/s that the device's memory allows
    device: str
    machine: str  # equal for runs between which the machine was not started anew
    date: str
    flags: list[str]
    environment: dict[str, str]
    extra: str = ""  # those of the flags and the environment that the user has added
    start_seconds: float
    client_cpu: float
    http_cpu: float | None = None
    report: Report


@dataclass(frozen=True)
class Pair:
    """One row's runs. Either is None if that side has none."""

    row: str
    ours: Run | None
    theirs: Run | None

    @property
    def lead(self) -> float | None:
        """How many times faster manylora is."""
        if self.ours is None or self.theirs is None:
            return None
        return _speed(self.ours) / _speed(self.theirs)

    @property
    def on_two_machines(self) -> bool:
        return self.lead is not None and self.ours.machine != self.theirs.machine


def this_machine() -> str:
    """Cloud machines often have one host name, so this tells them apart by their boot."""
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else uuid.uuid4().hex
    return boot[:8]


def read_runs(path: Path) -> list[Run]:
    if not path.exists():
        return []
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Run])
    except (msgspec.DecodeError, OSError) as error:
        raise ManyloraError(f"{path} holds no results of this comparison: {error}") from error


def write_runs(path: Path, runs: list[Run]) -> None:
    """Write one run a line. A process that is killed meanwhile leaves the former file."""
    lines = b",\n".join(msgspec.json.encode(run) for run in runs)
    draft = path.with_name(f"{path.name}.new")
    try:
        draft.write_bytes(b"[\n" + lines + b"\n]\n")
        draft.replace(path)
    except OSError as error:
        raise ManyloraError(f"cannot write {path}: {error}") from error


def check_comparable(runs: list[Run], device: str, rows: list[Row]) -> None:
    """Refuse to add these rows to runs from another device, or to mix toy runs with real ones."""
    for run in runs:
        if run.device != device or (run.shape == "tiny") != (rows[0].model.shape == "tiny"):
            raise ManyloraError(
                f"the file has a run of the shape {run.shape} on {run.device}, which cannot be "
                "compared with these. Name another file with --json."
            )


def pairs(runs: list[Run]) -> list[Pair]:
    """A pair for each row that has run."""
    found = []
    for row in ROWS:
        ours = [run for run in runs if (run.row, run.side) == (row.name, "manylora")]
        theirs = [run for run in runs if (run.row, run.side) == (row.name, "vllm")]
        latest = ours[-1] if ours else None
        if latest:
            theirs = [run for run in theirs if _same_work(run, latest)]
            # Saved runs from other machines count only if this one has none.
            theirs = [run for run in theirs if run.machine == latest.machine] or theirs
        if latest or theirs:
            found.append(Pair(row.name, latest, max(theirs, key=_speed, default=None)))
    return found


def adapters_against_none(found: list[Pair]) -> Pair | None:
    """Pair manylora over many adapters with vLLM on the base model, if both have run."""
    ours = {pair.row: pair.ours for pair in found}.get("zipf")
    theirs = {pair.row: pair.theirs for pair in found}.get("batch")
    if ours is None or theirs is None:
        return None
    return Pair("zipf against vLLM's batch", ours, theirs)


def table(runs: list[Run]) -> str:
    """The pairs in Markdown, with the comparisons between rows below them."""
    found = pairs(runs)
    lines = [title(found), "", "| Row | Unit | vLLM | manylora | Lead |", "|---|---|---|---|---|"]
    for pair in found:
        lead = "" if pair.lead is None else f"{pair.lead:.2f}"
        if pair.on_two_machines:
            lead += " (two machines)"
        unit = (pair.ours or pair.theirs).unit
        cells = [f"`{pair.row}`", unit, _figure(pair.theirs), _figure(pair.ours), lead]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *_notes(found)]).rstrip()


def title(found: list[Pair]) -> str:
    shown = [run for pair in found for run in (pair.ours, pair.theirs) if run]
    servers = sorted({f"{run.side} {run.version}" for run in shown})
    return f"{' and '.join(servers)} on {shown[0].device}, through HTTP"


def _notes(found: list[Pair]) -> list[str]:
    ours = {pair.row: pair.ours for pair in found if pair.ours}
    theirs = {pair.row: pair.theirs for pair in found if pair.theirs}
    notes = []
    if across := adapters_against_none(found):
        caveat = " (two machines)" if across.on_two_machines else ""
        notes.append(f"- manylora's `zipf` is {across.lead:.2f} times vLLM's `batch`{caveat}.")
    if "0.6b-stream-r16" in ours and "0.6b-stream" in ours:
        share = ours["0.6b-stream-r16"].value / ours["0.6b-stream"].value
        notes.append(f"- manylora's `0.6b-stream-r16` is {share:.0%} of its `0.6b-stream`.")
    for run in (*ours.values(), *theirs.values()):
        if run.ceiling:
            share = run.value / run.ceiling
            notes.append(f"- {run.side}'s `{run.row}` is {share:.0%} of the ceiling.")
        if run.extra:
            notes.append(f"- {run.side}'s `{run.row}` ran with `{run.extra}`.")
    return notes


def _same_work(one: Run, other: Run) -> bool:
    return (one.shape, one.report.workload) == (other.shape, other.report.workload)


def _speed(run: Run) -> float:
    return 1 / run.value if run.unit == TIME else run.value


def _figure(run: Run | None) -> str:
    return "" if run is None else f"{run.value:,.0f}"
