"""`manylora verify`."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from manylora.cli import make_app
from tests.support.launcher import MANYLORA, TIMEOUT

# The command, with a fault put in: it reads each adapter's scale 2% too large.
FAULTY = """
from manylora.adapters.formats.saved import SavedAdapter
from manylora.cli import main

right = SavedAdapter._lora
SavedAdapter._lora = lambda self, path, rank, scale: right(self, path, rank, 1.02 * scale)
main()
"""


def verify(program, files, *flags):
    """Return the exit status, and each row's cells by its name."""
    command = [*program, "verify", files / "base", "--lora", f"a={files / 'a'}", *flags]
    command += ["--pool-size", "64MiB"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    rows = [line.split() for line in done.stdout.splitlines()[2:]]
    assert [row[0] for row in rows] == ["(base)", "a"], done.stderr
    return done.returncode, {name: cells for name, *cells in rows}


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--device cpu --tp 2", marks=pytest.mark.slow),
        pytest.param("--device cuda --dtype bfloat16", marks=pytest.mark.gpu),
        pytest.param(
            "--device cuda --quantization fp8 --kv-cache-dtype fp8", marks=pytest.mark.gpu
        ),
    ],
)
def test_a_sound_engine_passes(files, flags):
    status, rows = verify(MANYLORA, files, *flags.split())
    assert (status, rows["(base)"][-1], rows["a"][-1]) == (0, "ok", "ok")


@pytest.mark.slow
def test_a_slightly_wrong_adapter_is_found(files):
    flags = ["--device", "cpu", "--prompt", "the rain in the north"]
    status, rows = verify([sys.executable, "-c", FAULTY], files, *flags)
    assert (status, rows["(base)"][-1], rows["a"][-1]) == (1, "ok", "OFF")
    assert 32 < int(rows["a"][0]) < 60  # tokens: of that prompt alone, and the new ones


def test_dummy_weights_are_refused():
    result = CliRunner().invoke(make_app(), ["verify", "any", "--load-format", "dummy"])
    assert result.exit_code == 2 and "needs the real weights" in result.output
