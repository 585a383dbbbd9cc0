"""One device's implementation of every kind of op."""

from dataclasses import dataclass

import torch

from manylora.ops.config import BackendConfig
from manylora.ops.interfaces import (
    ActivationOps,
    AttentionOps,
    ExpertOps,
    LinearOps,
    LoraOps,
    NormOps,
    RecurrentOps,
    SamplingOps,
    WorkLists,
)
from manylora.ops.pool import DevicePool


@dataclass(kw_only=True)
class Backend:
    """Holds one object for each interface. A subclass does no more than construct them.

    No op communicates with other ranks; the layers do that between ops.
    """

    config: BackendConfig
    pool: DevicePool
    activation_dtype: torch.dtype  # of the tensors that ops take and return
    work_lists: WorkLists
    linear: LinearOps
    lora: LoraOps
    norms: NormOps
    activations: ActivationOps
    attention: AttentionOps
    recurrent: RecurrentOps
    experts: ExpertOps
    sampling: SamplingOps

    def compiled_kernels(self) -> int:
        """Return how many kernels have been compiled, or loaded from a cache on disk, so far.

        The engine's stats report its growth since the start as `late_compiles`. A back end in plain
        torch compiles none. The others override this.
        """
        return 0
