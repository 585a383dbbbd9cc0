"""Records the experts that each row of a step is routed to, for `--return-routed-experts`.

A *chunk* is the tokens of one sequence in one step, and a *slot* identifies that sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.ops.config import BackendConfig
from manylora.runner.transfers import download
from manylora.spec.errors import ModelError
from manylora.spec.model import ModelSpec
from manylora.spec.plan import Chunk


@dataclass
class PendingRoutes:
    """A step's routes on their way to the host."""

    experts: Tensor
    placed: list[tuple[Chunk, int]]  # the chunks that report theirs, each with its first row

    def read(self) -> dict[int, bytes]:
        """Each chunk's rows, by slot. Call it only once the step has ended on the device."""
        experts = self.experts.numpy()
        return {
            chunk.slot: experts[row : row + chunk.count].tobytes() for chunk, row in self.placed
        }


class RouteLog:
    def __init__(self, model: ModelSpec, config: BackendConfig) -> None:
        if model.experts is None:
            raise ModelError("--return-routed-experts needs a listed family with routed experts.")
        rows = config.sites.shard.dp_groups * config.limits.tokens
        shape = (rows, len(model.layers), model.experts.per_token)
        #: Each layer with experts writes its column in every step. The others' stay 0, as in vLLM.
        self.experts = torch.zeros(shape, dtype=torch.int16, device=config.device)

    def launch(self, placed: Sequence[tuple[Chunk, int]]) -> PendingRoutes | None:
        """Start copying to the host the routes of the step that was just launched.

        `placed` has the step's chunks in row order, each with its first row.
        """
        reporting = [(chunk, row) for chunk, row in placed if chunk.reports_routes]
        if not reporting:
            return None
        last_chunk, last_row = reporting[-1]
        # On a CPU a download is no copy, and the next step overwrites the log.
        experts = self.experts[: last_row + last_chunk.count].clone()
        return PendingRoutes(download(experts), reporting)
