"""What a back end must know about the model and the device. It is fixed at start-up."""

from dataclasses import dataclass

import torch

from manylora.spec.model.sites import Sites
from manylora.spec.pages import PageLayout
from manylora.spec.plan import Limits


@dataclass(frozen=True)
class BackendConfig:
    sites: Sites  # the model's linear layers and norms, as this rank holds them
    layout: PageLayout  # where in the pool's pages the KV cache and adapters lie
    limits: Limits  # the most that one step holds
    device: torch.device
    dtype: torch.dtype  # of weights, adapters and, unless that is in FP8, the KV cache
    # Whether a back end without FP8 GEMMs still rounds their inputs to FP8, as a GPU would.
    emulate_activation_quant: bool = False
    # Whether each row's result must have the same bits whatever other rows its step has.
    deterministic: bool = False
