"""The example, as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_samples_follow_the_training():
    script = Path(__file__).parents[3] / "examples/train_and_swap.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=570)
    assert done.returncode == 0, done.stderr
    base, first, *_, last = done.stdout.splitlines()
    assert "Captain Lora" in last and "Captain Lora" not in base + first
