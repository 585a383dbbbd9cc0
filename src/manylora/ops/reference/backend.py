"""Composes the ops in plain torch."""

from manylora.ops.backend import Backend
from manylora.ops.config import BackendConfig
from manylora.ops.pool import DevicePool
from manylora.ops.reference.activations import ReferenceActivations
from manylora.ops.reference.attention import ReferenceAttention
from manylora.ops.reference.directory import DirectoryReader
from manylora.ops.reference.experts import ReferenceExperts
from manylora.ops.reference.linear import ReferenceLinear
from manylora.ops.reference.lora import ReferenceLora
from manylora.ops.reference.norms import ReferenceNorms
from manylora.ops.reference.recurrent import ReferenceRecurrent
from manylora.ops.reference.sampling import ReferenceSampling
from manylora.ops.reference.work_lists import ReferenceWorkLists


class ReferenceBackend(Backend):
    def __init__(self, config: BackendConfig, pool: DevicePool | None = None) -> None:
        """Given another back end's `pool`, it uses the same adapters, as a vision tower does."""
        pool = pool or DevicePool(config)
        directories = DirectoryReader(config, pool)
        linear = ReferenceLinear(config)
        lora = ReferenceLora(config, directories)
        super().__init__(
            config=config,
            pool=pool,
            activation_dtype=config.dtype,
            work_lists=ReferenceWorkLists(),
            linear=linear,
            lora=lora,
            norms=ReferenceNorms(lora, directories),
            activations=ReferenceActivations(lora),
            attention=ReferenceAttention(config, pool, lora, directories),
            recurrent=ReferenceRecurrent(config, pool, lora, directories),
            experts=ReferenceExperts(linear, directories),
            sampling=ReferenceSampling(),
        )
