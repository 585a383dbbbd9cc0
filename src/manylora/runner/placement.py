"""Which device each rank of each replica takes."""

import os
from dataclasses import dataclass

import torch

from manylora.spec.errors import ModelError
from manylora.spec.settings import Settings
from manylora.spec.shards import Shard


@dataclass(frozen=True)
class Placement:
    device: torch.device
    shard: Shard
    neighbours: int  # ranks on this machine, which divide its cores and its memory
    shared: bool  # whether two ranks of this replica have one GPU

    @classmethod
    def of(cls, settings: Settings, replica: int = 0, rank: int = 0) -> "Placement":
        """It asks for no device's memory, so the front may call it too."""
        place, count = replica * settings.tp + rank, settings.replicas * settings.tp
        if settings.torchrun:
            place, count = (int(os.environ[f"LOCAL_{name}"]) for name in ("RANK", "WORLD_SIZE"))
        devices = _devices(settings.device, count)
        team = devices[replica * settings.tp :][: settings.tp]
        on_gpus = devices[0].type == "cuda"
        shared = on_gpus and len(set(team)) < len(team)
        if on_gpus and len(set(devices)) < count and not settings.pool_size:
            raise ModelError("ranks that share a GPU need --pool-size, or each would take it all.")
        return cls(devices[place], settings.shard(rank), count, shared)

    def claim(self) -> None:
        """Make the device, and a share of the cores, this process's own."""
        try:
            torch.ones(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise _unusable(str(self.device), error) from error
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            if torch.cuda.get_device_capability(self.device) < (8, 0):
                raise ModelError(
                    "this GPU is older than Ampere, which Triton needs; use --device cpu."
                )
        if self.neighbours > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(torch.get_num_threads() // self.neighbours, 1))


def _devices(name: str, count: int) -> list[torch.device]:
    """One GPU stands for itself and those after it. A list names each rank's."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name
    try:
        devices = [torch.device(each.strip()) for each in name.split(",")]
    except RuntimeError as error:
        raise _unusable(name, error) from error
    kind, first = devices[0].type, devices[0].index or 0
    if len(devices) not in (1, count) or any(device.type != kind for device in devices):
        raise ModelError(f"device {name!r} must name one device, or {count} of one kind.")
    if kind != "cuda":
        if count > 1 and kind != "cpu":
            raise ModelError(f"--tp and --dp need CUDA devices or the CPU, and not {kind}.")
        return devices[:1] * count
    indices = [d.index or 0 for d in devices] if devices[1:] else list(range(first, first + count))
    if count > 1 and max(indices) >= (found := torch.cuda.device_count()):
        raise ModelError(
            f"{count} ranks on {name!r} need {max(indices) + 1} GPUs, but this machine shows "
            f"{found}. Lower --tp or --dp."
        )
    return [torch.device("cuda", index) for index in indices]


def _unusable(name: str, error: Exception) -> ModelError:
    reason = str(error).partition("\n")[0][:200]
    return ModelError(f"device {name!r} cannot be used: {reason}")
