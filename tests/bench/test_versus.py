"""The comparison with vLLM's server. vLLM itself needs a GPU, so only its flags are checked."""

import json
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.versus import memory, results
from benchmarks.versus.__main__ import parse_launch
from benchmarks.versus.comparison import plan_servers
from benchmarks.versus.files import ModelFiles
from benchmarks.versus.plot import LOSS_COLOR, save_plot
from benchmarks.versus.rows import ROWS, scaled_down
from benchmarks.versus.sides import Launch, Vllm
from manylora.adapters.formats.peft import read_adapter
from manylora.bench.load import Trace
from manylora.bench.report import summarize
from manylora.spec.errors import ManyloraError

ROOT = Path(__file__).parents[2]
ROW = {row.name: row for row in ROWS}


@pytest.fixture
def broken_vllm(tmp_path):
    """A Python that reports vLLM's version, and in which its server fails to start."""
    script = tmp_path / "python"
    script.write_text(
        '#!/bin/sh\n[ "$1" = -c ] && echo \'["0.26.0", true]\' && exit\n'
        "echo 'x ERROR out of memory'; exit 3\n"
    )
    script.chmod(0o755)
    return script


def read(files, name):
    return read_adapter(str(files.adapter(name)), files.spec, "bfloat16", lambda *_: None)


def run_of(side, row, value, machine="here", **changes):
    report = summarize(ROW[row].workload, [Trace(None, 0, 1, [1], 1)])
    run = results.Run(
        row=row, shape="s", side=side, version="1", value=value, device="GPU", machine=machine,
        unit=results.TIME if ROW[row].cold else results.RATE, date="", flags=[], environment={},
        start_seconds=0, client_cpu=0, report=report,
    )  # fmt: skip
    return replace(run, **changes)


def test_vllm_gets_no_more_slots_or_rank_than_a_row_uses(tmp_path, broken_vllm):
    side = Vllm(broken_vllm, parse_launch("VLLM_LORA_ENABLE_DUAL_STREAM=0 --seed=1"))
    rows = [row for row in ROWS if row.model == ROW["zipf"].model]
    groups = plan_servers(side, rows, tmp_path, 140 * memory.GIB)
    found = {}
    for server in (server for group in groups for server in group):
        flags = server.launch.flags
        wanted = ("--max-loras", "--max-lora-rank", "--max-cpu-loras")
        values = [int(flags[flags.index(flag) + 1]) for flag in wanted if flag in flags]
        found[" ".join(row.name for row in server.rows)] = values
        assert ("--no-enable-prefix-caching" in flags) == (server.rows[0].name != "rollout")
        assert ("--kv-cache-memory-bytes" in flags) == ([server] not in groups)
        assert flags[-1] == "--seed=1"
        assert server.launch.environment["VLLM_LORA_ENABLE_DUAL_STREAM"] == "0"
    assert found == {
        "stream-r16": [1, 16, 1],
        "first-cold": [1, 16, 8],
        "batch": [],
        "batch-8 long": [8, 16, 8],
        "rollout": [4, 16, 4],
        "zipf": [64, 64, 343],
    }
    assert 1 < len(groups) < len(found)


@pytest.mark.parametrize("row", ROWS, ids=ROW)
def test_vllm_has_a_graph_for_each_rows_usual_step(tmp_path, broken_vllm, row):
    files = ModelFiles.write(tmp_path, scaled_down(row).model)
    flags = Vllm(broken_vllm, Launch([])).launch([row], files, None).flags
    after = flags[flags.index("--cudagraph-capture-sizes") + 1 :]
    sizes = [int(word) for word in takewhile(str.isdigit, after)]
    assert row.sequences in sizes
    if row.sequences == 1:
        assert sizes == [1, row.workload.input_len]


def test_a_python_without_vllm_is_refused_before_anything_starts():
    with pytest.raises(ManyloraError, match="no Python that has vLLM"):
        Vllm(Path("/bin/false"), Launch([]))


def test_servers_start_together_only_as_far_as_they_fit():
    assert memory.fitting_together([60, 120, 40, 30, 50], 100) == [[0, 3], [1], [2, 4]]
    assert memory.fitting_together([1, 1], 0) == [[0], [1]]


def test_adapters_that_share_a_file_are_different_adapters(tmp_path):
    row = scaled_down(ROW["zipf"])
    files = ModelFiles.write(tmp_path, row.model)
    files.write_adapters(row)
    adapters = [read(files, name) for name in row.adapters()]
    assert len({each.digest for each in adapters}) == len(adapters)
    assert len({each.rank for each in adapters}) < len(adapters)


def test_our_latest_run_is_paired_with_vllms_best_on_the_same_machine(tmp_path):
    runs = [
        run_of("vllm", "batch", 900, "elsewhere"),
        run_of("vllm", "batch", 200),
        run_of("vllm", "batch", 100),
        run_of("vllm", "batch", 800, shape="another"),
        run_of("manylora", "batch", 500),
        run_of("manylora", "batch", 300),
        run_of("vllm", "first-cold", 100),
        run_of("vllm", "first-cold", 120),
        run_of("manylora", "first-cold", 125),
        run_of("vllm", "zipf", 50, "elsewhere"),
        run_of("manylora", "zipf", 250, extra="--speculation auto"),
        run_of("manylora", "stream-r16", 180, ceiling=200.0),
    ]
    results.write_runs(tmp_path / "runs.json", runs)
    lines = results.table(results.read_runs(tmp_path / "runs.json")).splitlines()
    assert lines[4:] == [
        "| `stream-r16` | tokens/s |  | 180 |  |",
        "| `first-cold` | ms | 100 | 125 | 0.80 |",
        "| `batch` | tokens/s | 200 | 300 | 1.50 |",
        "| `zipf` | tokens/s | 50 | 250 | 5.00 (two machines) |",
        "",
        "- manylora's `zipf` is 1.25 times vLLM's `batch`.",
        "- manylora's `stream-r16` is 90% of the ceiling.",
        "- manylora's `zipf` ran with `--speculation auto`.",
    ]


def test_the_plot_shows_that_many_adapters_lose_to_none(tmp_path):
    runs = [
        run_of("manylora", "zipf", 150),
        run_of("vllm", "zipf", 50),
        run_of("vllm", "batch", 200),
    ]
    save_plot(runs, tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert "3.00   150 against 50 tokens/s" in picture
    assert "0.75   150 against 200 tokens/s" in picture and LOSS_COLOR in picture


def test_runs_that_cannot_be_compared_stay_out_of_one_file():
    saved = [run_of("vllm", "batch", 100)]
    results.check_comparable(saved, "GPU", ROWS)
    for device, row in (("a CPU", ROW["zipf"]), ("GPU", scaled_down(ROW["zipf"]))):
        with pytest.raises(ManyloraError, match="Name another file"):
            results.check_comparable(saved, device, [row])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["4bit", "qwen3.5", "gpt-oss", "moe"])
def test_the_files_of_each_shape_fit_together(tmp_path, name):
    row = ROW[f"{name}-stream-r16"]
    files = ModelFiles.write(tmp_path, row.model)
    files.write_adapters(row)
    adapter = read(files, row.adapter_name(0))
    assert adapter.modules.keys() == files.targets().keys()
    assert sum(tensor.nbytes for tensor in adapter.tensors()) == files.adapter_bytes(16)


@pytest.mark.slow
def test_the_command_keeps_our_runs_when_vllm_fails_and_plots_saved_ones(tmp_path, broken_vllm):
    saved = tmp_path / "runs.json"

    def versus(*flags):
        command = [sys.executable, "-m", "benchmarks.versus", "--json", saved, *flags]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)

    rows = ["stream-r16", "first-cold", "batch", "rollout", "zipf"]
    done = versus("--tiny", "--work", tmp_path, "--vllm-python", broken_vllm, *rows)
    assert done.returncode == 1 and "out of memory" in done.stdout, done.stdout + done.stderr
    runs = {run["row"]: run for run in json.loads(saved.read_text())}
    assert list(runs) == rows, done.stdout
    assert runs["rollout"]["report"]["output_tokens"] == 12 * 8 * 12
    assert runs["rollout"]["http_cpu"] > 0
    assert runs["first-cold"]["report"]["adapters_used"] == 7
    assert runs["stream-r16"]["ceiling"] > runs["stream-r16"]["value"]

    theirs = runs["zipf"] | {"side": "vllm", "value": runs["zipf"]["value"] / 2}
    saved.write_text(json.dumps([*runs.values(), theirs]))
    shown = versus("--show", "--plot", tmp_path / "plot.svg")
    assert shown.returncode == 0 and "| 2.00 |" in shown.stdout, shown.stderr
    assert "2.00 " in (tmp_path / "plot.svg").read_text()
