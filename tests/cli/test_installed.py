"""What a newcomer runs first."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launcher import fetch, serving

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def test_the_demo_prints_each_adapters_answer():
    output = subprocess.check_output(
        [sys.executable, "examples/demo.py"], cwd=ROOT, text=True, timeout=500
    )
    for answer in ("Paris", "FROM orders WHERE total > 100;", '"city": "Lyon"', "LIVES IN LYON"):
        assert answer in output


def test_the_wheel_works_outside_the_checkout(files, tmp_path):
    site = tmp_path / "site"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*install, ROOT], check=True, timeout=300)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = [sys.executable, "-c", "import manylora; print(manylora.__file__)"]
    assert subprocess.check_output(where, text=True, timeout=300, **options).startswith(str(site))
    flags = [files / "base", "--lora", f"a={files / 'a'}", "--pool-size", "8MiB"]
    body = {"model": "a", "prompt": "a", "temperature": 0}
    with serving(*flags, program=[site / "bin/manylora"], **options) as server:
        assert fetch(f"{server.url}/")[0] == fetch(f"{server.url}/page/main.js")[0] == 200
        _, served = fetch(f"{server.url}/v1/completions", body)
    command = [site / "bin/manylora", "generate", *flags, "--device", "cpu", "--input", "-"]
    line = subprocess.check_output(
        command, input=json.dumps(body), text=True, timeout=300, **options
    )
    assert json.loads(line)["choices"] == served["choices"]
