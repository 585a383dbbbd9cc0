"""What a machine's GPUs and a container's cores mean for a rank."""

import pytest
import torch

from manylora.frontend.base_model import Base
from manylora.models.registry import read_model
from manylora.runner import placement
from manylora.runner.placement import Placement, limit_threads
from manylora.runner.startup import start_runner
from manylora.spec.errors import ModelError
from manylora.spec.settings import Settings
from tests.support.tiny import save_model

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that stands for /dev and the PCI bus, and a torch that the driver is too old for."""

    def init():
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(placement, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(placement, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def warning(**settings):
    return Placement.of(Settings(model="m", **settings)).device_warning


@pytest.mark.parametrize("tp", [1, 2])
def test_an_unusable_gpu_is_reported_before_the_weights_are_read(machine, caplog, tp):
    (machine / "nvidia0").touch()
    save_model(machine / "base")
    Base(Settings(model=str(machine / "base"), tp=tp))
    [record] = [record for record in caplog.records if record.name == "manylora"]
    assert record.levelname == "WARNING"
    assert "runs on the CPU" in record.message and TOO_OLD in record.message


def test_a_card_without_a_driver_and_a_torch_without_cuda(machine, monkeypatch):
    (machine / "card").mkdir()
    (machine / "card/vendor").write_text("0x10de\n")
    (machine / "card/class").write_text("0x020000\n")  # a network card
    assert warning() is None
    (machine / "card/class").write_text("0x030200\n")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in warning()


def test_who_chose_the_cpu_is_not_warned(machine, monkeypatch):
    (machine / "nvidia0").touch()
    assert warning(device="cpu") is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert warning() is None


@pytest.mark.parametrize("tp", [1, 4])
def test_who_chose_the_gpu_is_stopped_with_the_cause(machine, tp):
    with pytest.raises(ModelError, match=r"'cuda' cannot be used: .*CUDA 13\.0.* too old"):
        warning(device="cuda", tp=tp)


@pytest.mark.parametrize(("quota", "ranks", "threads"), [(96, 1, []), (8, 1, [8]), (8, 4, [2])])
def test_threads_follow_the_cpu_quota(monkeypatch, quota, ranks, threads):
    chosen = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(placement, "usable_cores", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 48)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    limit_threads(ranks)
    assert chosen == threads


def test_the_engine_reports_the_warning_for_the_page(machine):
    (machine / "nvidia0").touch()
    folder = save_model(machine / "base")
    _, info = start_runner(Settings(model="m", pool_size=2**23), read_model(folder), folder)
    assert info.device == "cpu" and TOO_OLD in info.device_warning
