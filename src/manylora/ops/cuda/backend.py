"""Composes the ops for NVIDIA GPUs."""

from manylora.ops.backend import Backend
from manylora.ops.config import BackendConfig
from manylora.ops.cuda.activations import CudaActivations
from manylora.ops.cuda.attention import CudaAttention
from manylora.ops.cuda.deterministic_tuning import DeterministicTuning
from manylora.ops.cuda.experts import CudaExperts
from manylora.ops.cuda.kernels import jit_functions
from manylora.ops.cuda.launch import LaunchContext
from manylora.ops.cuda.linear import CudaLinear
from manylora.ops.cuda.lora import CudaLora
from manylora.ops.cuda.norms import CudaNorms
from manylora.ops.cuda.recurrent import CudaRecurrent
from manylora.ops.cuda.sampling import CudaSampling
from manylora.ops.cuda.state_lists import StateLists
from manylora.ops.cuda.tuning import Tuning
from manylora.ops.cuda.work_lists import CudaWorkLists
from manylora.ops.pool import DevicePool
from manylora.spec.errors import ModelError


class CudaBackend(Backend):
    def __init__(self, config: BackendConfig, tuning: Tuning | None = None) -> None:
        """`tuning` describes the GPU. Tests give one to compile for a GPU that is not there."""
        rules = DeterministicTuning if config.deterministic else Tuning
        tuning = tuning or rules.of(config.device, config.dtype)
        if config.layout.kv_bytes == 1 and not tuning.has_fp8:
            raise ModelError("this GPU has no FP8, which came with Ada; drop --kv-cache-dtype fp8.")
        pool = DevicePool(config)
        context = LaunchContext(config, pool, tuning)
        attention = CudaAttention(context)
        state_lists = None
        if config.layout.state_pages:
            state_lists = StateLists(config.limits, tuning.delta_prefill().block_m)
        work_lists = CudaWorkLists(config.limits, attention.tilings.values(), state_lists)
        linear = CudaLinear(context)
        lora = CudaLora(context, work_lists)
        super().__init__(
            config=config,
            pool=pool,
            activation_dtype=config.dtype,
            work_lists=work_lists,
            linear=linear,
            lora=lora,
            norms=CudaNorms(context, lora),
            activations=CudaActivations(context, linear),
            attention=attention,
            recurrent=CudaRecurrent(context, lora),
            experts=CudaExperts(context, linear, lora),
            sampling=CudaSampling(context),
        )

    def compiled_kernels(self) -> int:
        """Count Triton's kernel variants so far, so that stats can report those after start-up."""
        count = 0
        for function in jit_functions():
            # In Triton's interpreter a function has no cache.
            for variants, *_ in getattr(function, "device_caches", {}).values():
                count += len(variants)
        return count
