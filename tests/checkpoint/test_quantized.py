"""Whole quantized models, read a part at a time, made up, and damaged."""

import json
import random
import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.checkpoint.files import Checkpoint, RandomTensors
from manylora.checkpoint.source import SINGLE
from manylora.models.registry import read_model
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.spec.errors import ModelError
from manylora.spec.model.names import HEAD
from manylora.spec.model.shards import Run, Shard
from manylora.spec.model.sites import model_sites
from tests.support.quantized import FORMATS, quantize_model
from tests.support.tiny import save_model

CPU = torch.device("cpu")
DOWN, SHAPE = "model.layers.1.mlp.down_proj", (64, 112)
WHOLE = Run.whole(64), Run.whole(112)
STATE = "weight.quant_state.bitsandbytes__nf4"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda family="llama": save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def written(base, tmp_path_factory):
    @cache
    def write(name, family="llama"):
        return quantize_model(base(family), tmp_path_factory.mktemp(name), name)

    return write


def opened(folder, quantization=None):
    return Checkpoint(folder, read_model(folder, quantization).quantization)


def dense(part):
    return part.dequantize() if isinstance(part, Quantized) else part


def parts(folder, ranks):
    """What the ranks ask for, but for the embedding."""
    for rank in range(ranks):
        for site in list(model_sites(read_model(folder), Shard(rank, ranks)))[1:]:
            yield from ((x.module, x.shape, x.outputs, site.inputs) for x in site.slices)


def cut(weight, rows, columns):
    return weight[rows.start : rows.stop, columns.start : columns.stop]


def any_runs(count):
    """Empty ones too, and ones that reach past the end."""
    chance = random.Random(0)
    yield from ([Run(0, 0, 8), WHOLE[1]], [WHOLE[0], Run(112, 112, 8)], [Run(63, 64, 1)] * 2)
    for _ in range(count):
        yield [Run(*sorted(chance.choices(range(size + 9), k=2)), 0) for size in SHAPE]


def rewritten(folder, tmp_path, changes):
    """A copy in which functions have changed tensors of DOWN, or dropped them with None."""
    folder = shutil.copytree(folder, tmp_path / "copy")
    tensors = load_file(folder / SINGLE)
    for name, change in changes.items():
        old = tensors.pop(f"{DOWN}.{name}", None)
        tensors |= {f"{DOWN}.{name}": change(old).contiguous()} if change else {}
    save_file(tensors, folder / SINGLE)
    return folder


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_ranks_parts_and_nothing_left_over(base, written, name, family):
    folder, plain = written(name, family)
    checkpoint, weights = opened(folder), load_file(plain / SINGLE)
    for module, shape, *runs in (*parts(folder, 1), *parts(folder, 3)):
        found, expected = checkpoint.matrix(module, shape, *runs), weights[f"{module}.weight"]
        assert torch.equal(dense(found), cut(expected, *runs))
        recipe = FORMATS[name]
        quantized = recipe.head if module == HEAD else not module.endswith(recipe.skip)
        assert isinstance(found, Quantized) == quantized and checkpoint.has_matrix(module)
    assert all(re.search("norm|embed", each) for each in checkpoint.unread())
    for key, expected in weights.items():
        assert torch.equal(checkpoint.module_weight(key.removesuffix(".weight")), expected)
    original = load_file(base(family) / SINGLE)[f"{DOWN}.weight"]
    assert 0 < (weights[f"{DOWN}.weight"] - original).norm() < 0.14 * original.norm()


@pytest.mark.parametrize("name", FORMATS)
def test_runs_that_start_anywhere(written, name):
    folder, plain = written(name)
    checkpoint, weight = opened(folder), load_file(plain / SINGLE)[f"{DOWN}.weight"]
    for runs in any_runs(30):
        found = checkpoint.matrix(DOWN, SHAPE, *runs)
        assert torch.equal(found.dequantize(), cut(weight, *runs))
        assert found.codes.is_contiguous() and found.scales.dtype == torch.float32
        assert (found.zeros is None) == (found.table is not None or found.codes.is_floating_point())
        if not FORMATS[name].shuffled:
            assert found.scales.shape[1] == len(found.groups.unique())


@pytest.mark.parametrize("name", ["gptq-4-desc-act", "ct-w4-actorder"])
def test_a_shuffled_part_keeps_all_scales_and_its_own_groups(written, name):
    checkpoint = opened(written(name)[0])
    whole, part = (checkpoint.matrix(DOWN, SHAPE, WHOLE[0], x) for x in (WHOLE[1], Run(5, 7, 2)))
    assert torch.equal(part.scales, whole.scales) and torch.equal(part.groups, whole.groups[5:7])
    assert (whole.groups.diff() < 0).any()


@pytest.mark.parametrize(
    ("name", "rounding"),
    [
        ("fp8-tensor", ActivationQuant()),
        ("fp8-static", ActivationQuant(scale=1 / 16)),
        ("fp8-block", ActivationQuant(128)),
        ("fbgemm", ActivationQuant()),
        ("ct-fp8-static", ActivationQuant(scale=1 / 16)),
        ("ct-fp8-channel", ActivationQuant()),
        ("ct-fp8-block", ActivationQuant(32)),
        ("ct-fp8-weights", None),
    ],
)
def test_how_inputs_are_rounded(written, name, rounding):
    folder = written(name)[0]
    assert opened(folder).matrix(DOWN, SHAPE, *WHOLE).input_quant == rounding
    made_up = RandomTensors(CPU, torch.float32, read_model(folder).quantization)
    assert made_up.matrix(DOWN, SHAPE, *WHOLE).input_quant == rounding


def test_q_k_and_v_keep_their_scales(written):
    checkpoint = opened(written("fp8-tensor")[0])
    qkv = [checkpoint.matrix(*part) for part in parts(written("fp8-tensor")[0], 1)][:3]
    assert len(Quantized.join(qkv).scales.unique()) == 3


def test_conversion_does_not_depend_on_the_part(base):
    checkpoint, weights = opened(base(), "fp8"), load_file(base() / SINGLE)
    weight, whole = weights[f"{DOWN}.weight"], checkpoint.module_weight(DOWN)
    assert 0.01 < (whole - weight).norm() / weight.norm() < 0.04
    for runs in any_runs(20):
        found = checkpoint.matrix(DOWN, SHAPE, *runs)
        assert (
            torch.equal(found.dequantize(), cut(whole, *runs))
            and found.input_quant == ActivationQuant()
        )
    for module in (HEAD, "model.embed_tokens", "model.layers.0.input_layernorm"):
        assert torch.equal(checkpoint.module_weight(module), weights[f"{module}.weight"])
    head = checkpoint.matrix(HEAD, (300, 64), Run.whole(300), Run.whole(64))
    assert torch.equal(head, weights["lm_head.weight"])


@pytest.mark.parametrize("name", FORMATS)
def test_made_up_weights_are_of_the_files_kind_and_keep_sizes(written, name):
    folder = written(name)[0]
    real, made_up = (
        opened(folder),
        RandomTensors(CPU, torch.float32, read_model(folder).quantization),
    )

    def kind(x):
        if not isinstance(x, Quantized):
            return x.shape
        sizes = [each.shape for each in (x.codes, x.scales, x.zeros, x.table) if each is not None]
        return sizes, x.codes.dtype, x.bits, bool((x.groups.diff() < 0).any())

    for part in parts(folder, 2):
        found = made_up.matrix(*part)
        weight = dense(found) * part[1][1] ** 0.5
        assert not len(weight) or (abs(weight.mean()) < 0.15 and 0.8 < weight.std() < 1.2)
        assert torch.equal(dense(found), dense(made_up.matrix(*part)))
        assert (
            torch.is_tensor(found) if part[0] == HEAD else kind(found) == kind(real.matrix(*part))
        )


@pytest.mark.parametrize("name", ["fp8-block", "ct-fp8-weights", "ct-w8", "gptq-8", "awq", "nf4"])
def test_a_quantized_part_is_no_view_of_the_file(written, tmp_path, name):
    folder = rewritten(written(name)[0], tmp_path, {})
    found = opened(folder).matrix(DOWN, SHAPE, *WHOLE)
    before = found.dequantize()
    with (folder / SINGLE).open("r+b") as file:
        file.write(bytes((folder / SINGLE).stat().st_size))
    assert torch.equal(found.dequantize(), before)


def first(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(0), value).view_as(tensor)


def text(**state):
    return lambda _: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("fp8-static", "weight_scale", None, "which its config.json calls for"),
        ("fp8-static", "weight_scale", first(torch.nan), "not finite"),
        ("fp8-tensor", "weight", lambda x: x.to(torch.float8_e5m2), "is F8_E5M2"),
        ("fp8-tensor", "weight", lambda x: x.T, r"has shape \(112, 64\)"),
        ("fp8-small-blocks", "weight_scale_inv", lambda x: x.T, r"calls for \(2, 4\)"),
        ("fp8-static", "input_scale", first(0), "is 0.0, not a positive"),
        ("fp8-static", "input_scale", None, "calls for"),
        ("ct-w4", "weight_shape", first(8), r"shape of \(8, 112\)"),
        ("ct-w4", "weight_packed", lambda x: x[:, 1:], r"calls for \(64, 14\)"),
        ("ct-w4-asymmetric", "weight_zero_point", None, "calls for"),
        ("ct-w4-actorder", "weight_g_idx", None, "calls for"),
        ("ct-w4-actorder", "weight_g_idx", first(-1), "outside 0 to 3"),
        ("gptq-4", "g_idx", first(4), "outside 0 to 3"),
        ("gptq-4", "scales", first(torch.inf), "not finite"),
        ("gptq-4", "scales", lambda x: x[:2], r"calls for \(4, 64\)"),
        ("gptq-4", "qweight", lambda x: x.short(), "is I16"),
        ("gptq-4-desc-act", "g_idx", None, "calls for"),
        ("awq", "qweight", lambda x: x.T, r"calls for \(112, 8\)"),
        ("awq", "qzeros", None, "calls for"),
        ("nf4", "weight", lambda x: x[1:], "3583 bytes, not 3584"),
        ("nf4", "weight.absmax", first(torch.nan), "not finite"),
        ("nf4", "weight.quant_map", lambda x: x[1:], r"calls for \(16,\)"),
        ("nf4", STATE, lambda x: x[:-1], "is damaged"),
        ("nf4", STATE, text(shape=[64, 112], blocksize=0), "block size"),
        ("nf4-double", "weight.nested_absmax", None, "calls for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_tensor_is_named(written, tmp_path, name, tensor, change, cause):
    checkpoint = opened(rewritten(written(name)[0], tmp_path, {tensor: change}))
    with pytest.raises(ModelError, match=f"{DOWN}.{tensor}\\b.*{cause}"):
        checkpoint.matrix(DOWN, SHAPE, *WHOLE)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq-4", {"g_idx": None, "bias": lambda _: torch.zeros(64)}),
        ("ct-w4", {"weight_g_idx": lambda _: torch.full((112,), -1)}),
        ("ct-w4", {"weight_zero_point": lambda _: torch.zeros(64, 4, dtype=torch.int8)}),
        ("fbgemm", {"weight_scale": torch.flatten}),
    ],
)
def test_what_older_writers_did(written, tmp_path, name, changes):
    checkpoint = opened(rewritten(written(name)[0], tmp_path, changes))
    expected = load_file(written(name)[1] / SINGLE)[f"{DOWN}.weight"]
    assert torch.equal(checkpoint.module_weight(DOWN), expected)
    assert not [each for each in checkpoint.unread() if DOWN in each]


def test_a_bias_that_matters_is_not_dropped(written, tmp_path):
    checkpoint = opened(rewritten(written("awq")[0], tmp_path, {"bias": lambda _: torch.ones(64)}))
    checkpoint.matrix(DOWN, SHAPE, *WHOLE)
    assert f"{DOWN}.bias" in checkpoint.unread()
    checkpoint.read(f"{DOWN}.bias", (64,))
    checkpoint.matrix(DOWN, SHAPE, *WHOLE)
    assert f"{DOWN}.bias" not in checkpoint.unread()
