"""Composes the ops for CPUs."""

import torch

from manylora.ops.backend import Backend
from manylora.ops.config import BackendConfig
from manylora.ops.cpu.activations import CpuActivations
from manylora.ops.cpu.attention import CpuAttention
from manylora.ops.cpu.experts import CpuExperts, DeterministicCpuExperts
from manylora.ops.cpu.kernels.vectors import CONVERTS_FLOAT16
from manylora.ops.cpu.launch import KernelSet
from manylora.ops.cpu.linear import CpuLinear
from manylora.ops.cpu.lora import CpuLora
from manylora.ops.cpu.memory import HugePagePool
from manylora.ops.cpu.norms import CpuNorms
from manylora.ops.cpu.recurrent import CpuRecurrent
from manylora.ops.cpu.sampling import CpuSampling
from manylora.ops.cpu.work_lists import CpuWorkLists
from manylora.ops.reference.directory import DirectoryReader
from manylora.spec.errors import ModelError

# If no matrix has more elements than this, kernels end before a second thread has woken.
_TOY_MATRIX = 2**17


class CpuBackend(Backend):
    def __init__(self, config: BackendConfig) -> None:
        if config.dtype == torch.float16 and not CONVERTS_FLOAT16:
            raise ModelError("this processor has no float16 instructions; use --dtype float32.")
        # A site is a linear layer, and its last bound is its number of outputs.
        largest_matrix = max(len(site.inputs) * site.bounds[-1] for site in config.sites)
        kernels = KernelSet(threaded=largest_matrix > _TOY_MATRIX)
        pool = HugePagePool(config)
        directories = DirectoryReader(config, pool)
        linear = CpuLinear(config, kernels)
        lora = CpuLora(config, pool, directories, kernels)
        experts = DeterministicCpuExperts if config.deterministic else CpuExperts
        super().__init__(
            config=config,
            pool=pool,
            activation_dtype=torch.float32,
            work_lists=CpuWorkLists(),
            linear=linear,
            lora=lora,
            norms=CpuNorms(lora, directories, kernels, config.deterministic),
            activations=CpuActivations(lora, kernels, config.deterministic),
            attention=CpuAttention(config, pool, lora, directories, kernels),
            recurrent=CpuRecurrent(config, pool, lora, directories),
            experts=experts(linear, directories),
            sampling=CpuSampling(kernels),
        )
        self._kernels = kernels

    def compiled_kernels(self) -> int:
        """Count the kernels so far. The engine's stats report the growth as `late_compiles`."""
        return len(self._kernels)
