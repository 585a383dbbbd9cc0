"""The readers and the tests' writers, against what the formats' own libraries made."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from manylora.checkpoint.files import Checkpoint
from manylora.checkpoint.source import SINGLE
from manylora.spec.model.quantization import parse_quantization
from manylora.spec.model.shards import Run
from tests.checkpoint.make_fixtures import CASES, FOLDER, MODULE, sampled, source
from tests.support.quantized import describe, write


def config(case):
    return json.loads(safe_open(FOLDER / f"{case}.safetensors", "pt").metadata()["config"])


@pytest.mark.parametrize("case", CASES)
def test_a_reader_gives_the_librarys_result(case, tmp_path):
    expected = load_file(shutil.copy(FOLDER / f"{case}.safetensors", tmp_path / SINGLE))["result"]
    checkpoint, shape = Checkpoint(tmp_path, parse_quantization(config(case))), CASES[case][3]
    found = checkpoint.matrix(MODULE, shape, *map(Run.whole, shape)).dequantize()
    assert torch.equal(sampled(found).to(expected.dtype), expected)
    assert checkpoint.unread() == ["result"]
    assert (found - source(case)[1]).norm() < 0.16 * found.norm()


@pytest.mark.parametrize("case", CASES)
def test_a_writer_gives_the_librarys_tensors(case):
    recipe, weight = source(case)
    theirs = load_file(FOLDER / f"{case}.safetensors")
    ours = {f"{MODULE}.{name}": x for name, x in write(weight, recipe, MODULE)[0].items()}
    assert {*ours, "result"} == set(theirs)
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert torch.equal(*(x.flatten().view(torch.uint8) for x in (tensor, theirs[name]))), name
    schemes = [parse_quantization(x).scheme(MODULE) for x in (config(case), describe(recipe))]
    assert schemes[0] == schemes[1]
