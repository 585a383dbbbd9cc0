"""Which device each rank of each replica takes.

A replica is one copy of the model (`--dp`). A rank is one of the processes that a replica is
divided over (`--tp`).
"""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Shard
from manylora.spec.resources import usable_cores
from manylora.spec.settings import Settings

DEVICE_FILES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"  # the start of the PCI class of every GPU


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    device: torch.device
    shard: Shard
    local_world_size: int  # the ranks on this machine, which divide its cores and its memory
    shares_gpu: bool  # whether two ranks of this replica have the same GPU, which NCCL refuses
    device_warning: str | None = None  # why "auto" chose the CPU on a machine with a GPU

    @classmethod
    def of(cls, settings: Settings, replica: int = 0, rank: int = 0) -> "Placement":
        """Place one rank. This allocates nothing on a device, so the HTTP process may call it."""
        if settings.torchrun:
            local_rank = int(os.environ["LOCAL_RANK"])
            local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
        else:
            local_rank = replica * settings.tp + rank
            local_world_size = settings.replicas * settings.tp

        name = settings.device
        warning = None
        if name == "auto" and torch.cuda.is_available():
            name = "cuda"
        elif name == "auto":
            name = "cpu"
            warning = _unusable_gpu_warning()

        devices = _local_devices(name, local_world_size)
        on_gpus = devices[0].type == "cuda"
        if on_gpus and len(set(devices)) < local_world_size and not settings.pool_size:
            raise ModelError("ranks that share a GPU need --pool-size, or each would take it all.")
        of_replica = devices[replica * settings.tp : (replica + 1) * settings.tp]
        shares_gpu = on_gpus and len(set(of_replica)) < len(of_replica)
        return cls(devices[local_rank], settings.shard(rank), local_world_size, shares_gpu, warning)

    def claim(self) -> None:
        """Check that the device works, make it current, and take this rank's share of the cores."""
        try:
            torch.ones(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise _unusable(str(self.device), _first_line(error)) from error
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            if torch.cuda.get_device_capability(self.device) < (8, 0):
                raise ModelError(
                    "this GPU is older than Ampere, which Triton needs; use --device cpu."
                )
        limit_threads(self.local_world_size)


def limit_threads(processes: int = 1) -> None:
    """Give torch an equal share of the cores, unless the user has set OMP_NUM_THREADS.

    torch counts the machine's cores. With more threads than a container's CPU quota, the kernel
    would stop the whole container for part of every period.
    """
    cores = min(torch.get_num_threads(), usable_cores())
    threads = max(cores // processes, 1)
    if threads < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)


def _local_devices(name: str, count: int) -> list[torch.device]:
    """The devices of this machine's `count` ranks.

    `name` lists one for each rank, or is a single one. A single GPU stands for itself and the
    GPUs after it.
    """
    try:
        devices = [torch.device(each.strip()) for each in name.split(",")]
    except RuntimeError as error:
        raise _unusable(name, _first_line(error)) from error
    kind = devices[0].type
    if len(devices) not in (1, count) or any(device.type != kind for device in devices):
        raise ModelError(f"device {name!r} must name one device, or {count} of one kind.")
    if kind != "cuda":
        if count > 1 and kind != "cpu":
            raise ModelError(f"--tp and --dp need CUDA devices or the CPU, and not {kind}.")
        return [devices[0]] * count

    indices = [device.index or 0 for device in devices]
    if len(indices) == 1:
        indices = list(range(indices[0], indices[0] + count))
    found = torch.cuda.device_count()
    if not found:
        raise _unusable(name, _why_no_cuda())
    if count > 1 and max(indices) >= found:
        raise ModelError(
            f"{count} ranks on {name!r} need {max(indices) + 1} GPUs, but this machine shows "
            f"{found}. Lower --tp or --dp."
        )
    return [torch.device("cuda", index) for index in indices]


def _unusable_gpu_warning() -> str | None:
    """Say why torch sees no GPU, if the machine has one that the user has not hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not _has_nvidia_gpu():
        return None
    return f"this machine has an NVIDIA GPU, but the model runs on the CPU: {_why_no_cuda()}"


def _has_nvidia_gpu() -> bool:
    """Look for the driver's device files, and on the PCI bus for a card that has no driver."""
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"torch was built for CUDA {torch.version.cuda}, and says: {_first_line(error)}"
    return "torch finds no CUDA device."


def _unusable(name: str, reason: str) -> ModelError:
    return ModelError(f"device {name!r} cannot be used: {reason}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:400]
