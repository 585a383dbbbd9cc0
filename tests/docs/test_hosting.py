"""Runs the commands of `docs/hosting.md` as they stand, on the real model."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.deadlines import TIMEOUT
from tests.support.launcher import serving

ROOT = Path(__file__).parents[2]
HAS_TOOLS = shutil.which("curl") and shutil.which("jq")


@pytest.mark.skipif(not (HAS_TOOLS or os.environ.get("CI")), reason="needs curl and jq")
def test_from_nothing_to_two_customers_a_canary_and_a_bill(tmp_path):
    page = (ROOT / "docs/hosting.md").read_text()
    launch, *blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    export, command = map(shlex.split, launch.splitlines())
    variables = os.environ | dict([export[1].split("=")]) | {"no_proxy": "127.0.0.1"}
    assert command[:2] == ["manylora", "serve"]
    with serving(*command[2:], "--pool-size", "256MiB", cwd=tmp_path, env=variables) as server:
        script = "".join(blocks).replace("http://127.0.0.1:8000", server.url)
        shell = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(
            shell, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=TIMEOUT
        )
    assert done.returncode == 0, done.stderr
    printed = [json.loads(line) for line in done.stdout.splitlines()]
    assert None not in printed  # which is what jq makes of an error

    _, _, _, sql, capitals, status, names, _, _, *rest = printed
    assert sql.startswith("SELECT") and capitals.isupper()
    assert (status, names) == (404, ["acme/helper", "globex/helper"])
    *answered, old, new, rolled_back, _, acme, globex = rest
    assert [arm["requests"] for arm in (old, new)] == [
        answered.count(arm["digest"]) for arm in (old, new)
    ]
    assert old["requests"] + new["requests"] == 4 and rolled_back == old["digest"]
    assert (acme["tenant"], acme["requests"], globex["requests"]) == ("acme", 5, 1)
    assert acme["cents"] > globex["cents"] > 0
