"""Measure manylora's server and then vLLM's, add the runs to a JSON file, and print its table.

    python -m benchmarks.versus --list                        # the rows, and each server's flags
    python -m benchmarks.versus --json versus.json            # every row, on both sides
    python -m benchmarks.versus --json versus.json --only manylora zipf 'batch*'
    python -m benchmarks.versus --json versus.json --show --plot versus.svg
    python -m benchmarks.versus --json tiny.json --only manylora --tiny     # to try on a CPU

The exit status is 1 if a row could not be measured.
"""

import argparse
import asyncio
import shlex
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.versus import results
from benchmarks.versus.comparison import Comparison, Device, plan_servers
from benchmarks.versus.rows import ROWS, Row, scaled_down
from benchmarks.versus.sides import Launch, Manylora, Side, Vllm
from manylora.cli.process import run
from manylora.spec.errors import ManyloraError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.versus",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], help="names or patterns (default: all)")
    add("--json", type=Path, metavar="FILE", help="each run is added to it as it ends")
    add("--only", choices=["manylora", "vllm"], help="measure one side")
    add("--list", action="store_true", help="show the servers and their rows, and run nothing")
    add("--show", action="store_true", help="show what FILE holds, and run nothing")
    add("--plot", type=Path, metavar="PICTURE", help="an .svg or .png file")
    add("--start-together", action="store_true", help="start at once the servers that fit the GPU")
    add("--vllm-python", type=Path, metavar="PATH", default=Path(".rivals/vllm/bin/python"))
    for side in ("manylora", "vllm"):
        help_text = "more flags, after any NAME=VALUE for its environment"
        add(f"--{side}-flags", type=parse_launch, default="", metavar="'...'", help=help_text)
    work = Path(tempfile.gettempdir(), "manylora-versus")
    add("--work", type=Path, default=work, metavar="FOLDER", help="for adapters and servers' logs")
    add("--tiny", action="store_true", help="a toy model and small workloads")
    add("--timeout", type=float, default=400, help="seconds that a start or a row may take")
    return parser


def parse_launch(line: str) -> Launch:
    """Read a line as a shell does: assignments to the environment come before the flags."""
    words = shlex.split(line)
    environment = {}
    while words and "=" in words[0] and not words[0].startswith("-"):
        name, _, value = words.pop(0).partition("=")
        environment[name] = value
    return Launch(words, environment)


def chosen_rows(args: argparse.Namespace) -> list[Row]:
    for pattern in args.rows:
        if not any(fnmatchcase(row.name, pattern) for row in ROWS):
            names = ", ".join(row.name for row in ROWS)
            raise ManyloraError(f"no row is called {pattern!r}. The rows are {names}.")
    rows = [row for row in ROWS if any(fnmatchcase(row.name, pattern) for pattern in args.rows)]
    return [scaled_down(row) for row in rows] if args.tiny else rows


def chosen_sides(args: argparse.Namespace) -> list[Side]:
    sides: list[Side] = []
    if args.only != "vllm":
        sides.append(Manylora(args.manylora_flags))
    if args.only != "manylora":
        sides.append(Vllm(args.vllm_python, args.vllm_flags))
    return sides


async def measure(args: argparse.Namespace) -> bool:
    """Measure or list the chosen rows. Returns whether all could be measured."""
    rows = chosen_rows(args)
    sides = chosen_sides(args)
    device = Device.find()
    work = args.work.absolute()
    shared_bytes = device.memory if args.start_together else 0
    groups = [group for side in sides for group in plan_servers(side, rows, work, shared_bytes)]
    if args.list:
        for group in groups:
            print(*(server.describe() for server in group), "", sep="\n")
        return True
    comparison = Comparison(args.json, device, rows, args.timeout)
    for group in groups:
        await comparison.measure(group)
    return not comparison.failures


async def compare(args: argparse.Namespace) -> bool:
    complete = args.show or await measure(args)
    if args.list:
        return True
    runs = results.read_runs(args.json)
    if args.show:
        names = {row.name for row in chosen_rows(args)}
        runs = [run for run in runs if run.row in names]
    if not runs:
        raise ManyloraError(f"{args.json} holds no run of these rows.")
    print(f"\n{results.table(runs)}", flush=True)
    if args.plot:
        from benchmarks.versus.plot import save_plot  # only this needs matplotlib

        await asyncio.to_thread(save_plot, runs, args.plot)
    return complete


def main() -> None:
    parser = make_parser()
    args = parser.parse_intermixed_args()
    if not args.json and not args.list:
        parser.error("name the file for the results with --json")
    if args.work.is_file():
        parser.error(f"--work must be a folder, and {args.work} is a file")
    sys.exit(0 if run(compare(args)) else 1)


if __name__ == "__main__":
    main()
