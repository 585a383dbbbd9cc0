"""Base models that are stored oddly or wrongly, and what the engine settles on as it starts."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.checkpoint.files import Checkpoint
from manylora.checkpoint.source import INDEX, SINGLE, locate
from manylora.spec.errors import ModelError
from tests.support.checks import assert_matches, prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, save_model

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    save_model(folder / "single")
    save_model(folder / "sharded", shard_size="100KB")
    return folder


@pytest.fixture
def single(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "single")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "sharded")


def rewrite(folder, changes):
    tensors = load_file(folder / SINGLE) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / SINGLE, {"format": "pt"})


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"has no {UP}"),
        ({"lm_head.weight": None}, "has no lm_head.weight"),
        ({"lm_head.bias": torch.ones(300)}, "holds lm_head.bias"),
        ({UP: torch.ones(64, 112)}, rf"{UP} has shape \(64, 112\), .* \(112, 64\)"),
        ({UP: torch.ones(112, 64, dtype=torch.int8)}, f"{UP} is I8"),
        ({UP: torch.ones(112, 64).to(torch.float8_e4m3fn)}, f"{UP} is F8_E4M3"),
    ],
    ids=["missing", "no head", "extra", "misshapen", "integers", "fp8"],
)
def test_a_wrong_tensor_is_named(single, changes, cause):
    rewrite(single, changes)
    with pytest.raises(ModelError, match=cause):
        Local(single)


def test_layers_that_the_config_leaves_out(single):
    configure(single, num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"holds model\.layers\.1\..*9 such tensors"):
        Local(single)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: b"",
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
    ids=["last byte", "in the header", "empty", "pointer"],
)
def test_a_damaged_shard_is_named(sharded, damage):
    shard = max(sharded.glob("*.safetensors"))
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ModelError, match=f"{shard.name} is cut off, a Git LFS pointer"):
        Checkpoint(sharded)


def test_a_missing_shard_is_named(sharded):
    (shard := min(sharded.glob("*.safetensors"))).unlink()
    with pytest.raises(ModelError, match=f"has no {shard.name}"):
        Checkpoint(sharded)


@pytest.mark.parametrize("content", ["{", "{}", '{"weight_map": {"a": 1}}'])
def test_a_broken_index(sharded, content):
    (sharded / INDEX).write_text(content)
    with pytest.raises(ModelError, match=INDEX):
        Checkpoint(sharded)


def test_only_a_pickle(single):
    torch.save(load_file(single / SINGLE), single / "pytorch_model.bin")
    (single / SINGLE).unlink()
    with pytest.raises(ModelError, match="safetensors files only"):
        Checkpoint(single)


def test_leftovers_that_transformers_ignores(single, sharded):
    rewrite(single, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    shutil.copy(sharded / INDEX, single)
    assert_matches(Local(single).generate(prompt(20)), Oracle(single))


def test_a_stored_head_wins_over_the_config(single, originals):
    configure(single, tie_word_embeddings=True)
    assert_matches(Local(single).generate(prompt(20)), Oracle(originals / "single"))


def test_the_files_may_change_once_they_are_read(single, originals):
    local = Local(single)
    with (single / SINGLE).open("r+b") as file:
        file.write(bytes((single / SINGLE).stat().st_size))
    assert_matches(local.generate(prompt(20)), Oracle(originals / "single"))


def test_dummy_weights_need_only_the_config_and_repeat(single):
    (single / SINGLE).unlink()
    first, second = (Local(single, load_format="dummy").generate(prompt(20)) for _ in range(2))
    assert first.tokens == second.tokens and torch.equal(first.logprobs, second.logprobs)
    assert len(set(first.tokens)) > 1 and (first.logprobs < -0.1).all()


@pytest.mark.parametrize(
    ("settings", "length", "warned"),
    [({"pages": 32}, 512, False), ({"pages": 8}, 96, True), ({"max_model_len": 99}, 99, False)],
)
def test_a_lowered_default_length_is_logged(single, caplog, settings, length, warned):
    with caplog.at_level(logging.WARNING, "manylora"):
        assert Local(single, **settings).info.max_model_len == length
    assert (f"512 tokens, so the longest sequence is {length}" in caplog.text) == warned


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 513}, "513, but the model's context is 512"),
        ({"max_model_len": 200, "pages": 8}, "holds 128 tokens, too few for sequences of 200"),
        ({"pages": 1}, "Raise --pool-size"),
        ({"pages": 2**40}, "the device has room for"),
        ({"device": "abacus"}, "device 'abacus' cannot be used"),
    ],
)
def test_settings_that_cannot_be_met(single, settings, cause):
    with pytest.raises(ModelError, match=cause):
        Local(single, **settings)


def test_a_folder_that_holds_an_adapter_instead(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match=r"no config\.json.*--lora"):
        locate(str(tmp_path), weights=True)


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_only_what_is_needed_is_downloaded_and_from_one_commit(
    originals, tmp_path, monkeypatch, kind, weights
):
    remote = shutil.copytree(originals / kind, tmp_path / "remote")
    needed = {path.name for path in remote.iterdir() if weights or "model" not in path.name}
    (remote / "consolidated.safetensors").touch()
    (snapshot := tmp_path / "c0ffee").mkdir()
    revisions = []

    def download(repository, revision, allow_patterns, tqdm_class):
        assert repository == "someone/model"
        revisions.append(revision)
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy(path, snapshot)
        return str(snapshot)

    def download_one(repository, name, revision):
        return f"{download(repository, revision, [name], None)}/{name}"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_one)
    assert locate("someone/model@v2", weights) == snapshot
    assert {path.name for path in snapshot.iterdir()} == needed
    assert revisions == ["v2", "c0ffee", "c0ffee"][: 2 + weights]
