"""The kernels compile, and fit in shared memory, for cards that are not here."""

import json
import os
import subprocess
import sys

import pytest

from manylora.bench.shapes import SHAPES

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "capability", "shared_kib"),
    [("llama-3.1-8b", "bfloat16", 90, 227), ("qwen3-0.6b", "float16", 86, 99)],
)
def test_every_launch_compiles(shape, dtype, capability, shared_kib):
    arguments = json.dumps(SHAPES[shape]), dtype, str(capability), str(shared_kib * 1024)
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.offline", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    kernels = json.loads(printed)
    assert {"shrink", "expand", "attend", "score", "sample"} <= {name for name, _ in kernels}
    assert max(shared for _, shared in kernels) <= shared_kib * 1024
