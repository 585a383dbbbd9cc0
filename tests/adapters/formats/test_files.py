"""The weights file as trainers leave it, and as accidents do."""

import json
import os
import zipfile
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load

from manylora.adapters.formats import tensors as reading
from manylora.spec.errors import AdapterError

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def as_bin(folder, change=lambda tensors: tensors):
    torch.save(change(load((folder / WEIGHTS).read_bytes())), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    return folder


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.", "module.base_model.model._orig_mod."),
        (".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
        (".weight", ".default.weight"),
    ],
)
def test_wrappers_in_keys(llama, plain, edit, old, new):
    folder = edit(lambda t: {key.replace(old, new): value for key, value in t.items()})
    assert llama.read(folder).digest == llama.read(plain).digest


@pytest.mark.parametrize("targets", ["all-linear", ".*_proj", ["v_proj"], None])
def test_tensors_count_and_not_target_modules(llama, plain, edit, targets):
    assert llama.read(edit(target_modules=targets)).digest == llama.read(plain).digest


def test_training_state_is_not_applied(llama, plain, edit):
    state = {
        f"{Q}.lora_velora_embed": torch.ones(3, dtype=torch.float16),
        f"{Q}.lora_monteclora_sampler.std_prior": torch.ones(5),
    }
    assert llama.read(edit(lambda t: t | state)).digest == llama.read(plain).digest


@pytest.mark.parametrize("saved", reading.FLOATS.values(), ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_float_types_in_both_containers(llama, plain, edit, saved, dtype):
    folder = edit(lambda t: {key: value.to(saved) for key, value in t.items()})
    adapter = llama.read(folder, dtype)
    lora = adapter.modules["model.layers.1.self_attn.q_proj"]
    original = load((plain / WEIGHTS).read_bytes())
    for got, expected in ((lora.a, original[A]), (lora.b, original[B].T)):
        expected = expected.to(saved).to(getattr(torch, dtype))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert llama.read(as_bin(folder), dtype).digest == adapter.digest


def test_overflow_depends_on_the_served_type(llama, edit):
    folder = edit(lambda t: t | {B: torch.full_like(t[B], -1e5)})
    assert llama.read(folder, "bfloat16").rank == 8
    with pytest.raises(
        AdapterError, match=r"q_proj\.lora_B in layer 1 .*1e\+05.*overflows float16"
    ):
        llama.read(folder, "float16")


def one_value(tensor, value):
    tensor[3, 5] = value
    return tensor


DAMAGE = {
    "lora_A in layer 1 holds NaN": lambda t: t | {A: one_value(t[A], torch.nan)},
    "lora_B in layer 1 holds NaN or infinity": lambda t: t | {B: one_value(t[B], torch.inf)},
    "q_proj in layer 1 has lora_A but no lora_B": lambda t: {k: t[k] for k in t if k != B},
    "has lora_B but no lora_A": lambda t: {k: t[k] for k in t if k != A},
    "no LoRA tensors": lambda t: {},
    "has the type (I8|torch.int8)": lambda t: t | {A: t[A].to(torch.int8)},
    r"shape \[512\].*gather": lambda t: t | {A: t[A].flatten()},
    "lora_A.*gather": lambda t: t | {A: torch.zeros(0)},
    "is 4 x 64 .* rank 8": lambda t: t | {A: t[A][:4]},
    "name one tensor": lambda t: t | {f"_orig_mod.{A}": t[A].clone()},
    "DoRA": lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(64)},
    "v_head.weight.*neither a LoRA": lambda t: t | {"v_head.weight": torch.ones(1, 64)},
    "lora_embedding_A.*fits no module": lambda t: t | {f"{Q}.lora_embedding_A": t[A].clone()},
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_wrong_tensors(llama, edit, message, dtype):
    for folder in (edit(DAMAGE[message]), as_bin(edit(), DAMAGE[message])):
        with pytest.raises(AdapterError, match=message):
            llama.read(folder, dtype)


def test_config_of_another_rank(llama, edit):
    with pytest.raises(AdapterError, match=r"is 8 x .* rank 16"):
        llama.read(edit(r=16))


@pytest.mark.parametrize("pickled", [False, True])
def test_damaged_file_loads_once_it_is_whole(llama, plain, edit, pickled):
    folder = as_bin(edit()) if pickled else edit()
    (path,) = folder.glob("adapter_model.*")
    whole = path.read_bytes()
    for content, message in (
        (b"", "not a valid"),
        (whole[:100], "cut off"),
        (whole[:-100], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "git lfs pull"),
    ):
        path.write_bytes(content)
        with pytest.raises(AdapterError, match=message):
            llama.read(folder)
    path.write_bytes(whole)
    assert llama.read(folder).digest == llama.read(plain).digest


@pytest.mark.parametrize("pickled", [False, True])
def test_tensors_do_not_follow_the_file(edit, pickled):
    (path,) = (as_bin(edit()) if pickled else edit()).glob("adapter_model.*")
    tensor = reading.read_tensors(path)[A]
    before = tensor.clone()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(tensor, before)


def test_tensors_may_cross_blocks_and_lie_at_any_offset(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_READ_BLOCK_BYTES", 7)
    wanted = {"odd": torch.rand(3).half(), "wide": torch.rand(2, 5), "one": torch.tensor(2.5)}
    header, content = {}, b""
    for key, tensor in wanted.items():
        offsets = [len(content), len(content) + tensor.nbytes]
        kind = f"F{8 * tensor.itemsize}"
        header[key] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": offsets}
        content += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    (tmp_path / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + content)
    found = reading.read_tensors(tmp_path / WEIGHTS)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert found["wide"].data_ptr() % 4 == 0


def test_file_that_is_written_while_read(llama, edit, monkeypatch):
    read_header = reading._read_header

    def then_cut(path):
        header = read_header(path)
        os.truncate(path, path.stat().st_size - 4)
        return header

    monkeypatch.setattr(reading, "_read_header", then_cut)
    with pytest.raises(AdapterError, match="changed while it was read"):
        llama.read(edit())


def test_pickle_runs_no_code(llama, edit, tmp_path, monkeypatch):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(AdapterError, match="other than named tensors"):
        llama.read(as_bin(edit(), lambda t: t | {A: Maker()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda t: list(t.values()),
        lambda t: {"state_dict": t},
        lambda t: {0: t[A]},
        lambda t: t | {A: t[A].to("meta")},
        lambda t: t | {A: t[A].to_sparse()},
    ],
)
def test_pickle_of_other_things(llama, edit, change):
    with pytest.raises(AdapterError, match="other than named tensors"):
        llama.read(as_bin(edit(), change))


def test_pickle_of_parameters(llama, plain, edit):
    folder = as_bin(edit(), lambda t: {key: torch.nn.Parameter(t[key]) for key in t})
    assert llama.read(folder).digest == llama.read(plain).digest


def test_pickle_that_claims_more_than_it_holds(llama, edit):
    huge = {A: torch.ones(1).expand(2**31, 64), B: torch.ones(1).expand(64, 2**31)}
    with pytest.raises(AdapterError, match="claims more values"):
        llama.read(as_bin(edit(r=2**31), lambda _: huge))


def test_size_limit(llama, edit, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**20))
    large = torch.zeros(2**18)
    packed = as_bin(edit())
    with zipfile.ZipFile(packed / "adapter_model.bin", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("adapter_model/data/99", bytes(2**20))
    shared = as_bin(edit(), lambda _: dict.fromkeys("abcdefgh", large[: 2**15].clone()))
    for folder in (edit(lambda _: {A: large}), packed, shared):
        with pytest.raises(AdapterError, match=r"takes 1\.\d MiB, but .* 256\.0 KiB"):
            llama.read(folder)
