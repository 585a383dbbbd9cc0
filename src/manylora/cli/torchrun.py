"""Under torchrun, every rank runs the same command line. Only rank 0 goes on to serve."""

import logging
import os

import msgspec

from manylora.cli.log_formats import log_to_stderr
from manylora.spec.errors import ModelError
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")


def join_torchrun(settings: Settings) -> Settings:
    """Return the settings that rank 0 serves with. On torchrun's other ranks, never return."""
    if settings.tp == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return settings
    world_size = int(os.environ["WORLD_SIZE"])
    if world_size != settings.tp or settings.replicas > 1:
        raise ModelError(
            f"torchrun has started {world_size} ranks; give --tp {world_size}, and no --dp."
        )
    # This tells the engine that torchrun has started the other ranks, so that it starts none.
    settings = msgspec.structs.replace(settings, torchrun=True)
    rank = int(os.environ["RANK"])
    if rank == 0:
        return settings

    log_to_stderr(prefix=f"rank {rank}: ")
    logger.info("starting %r", settings.model)
    # Imported here because it loads torch, which is slow.
    from manylora.engine.ranks.follower_process import follow_under_torchrun

    follow_under_torchrun(settings, rank)
