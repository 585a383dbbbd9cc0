"""What the rivals' kernels import from the rest of their engines, as it would be on an H100."""

import sys
from types import ModuleType, SimpleNamespace

import torch
import triton
import triton.language as tl


class _Off:
    """Any environment switch, logger or registration: it is false, and calling it does nothing."""

    def __getattr__(self, name: str) -> "_Off":
        return self

    def __call__(self, *args: object, **kwargs: object) -> None:
        return None

    def __bool__(self) -> bool:
        return False


def stand_in_for_engines() -> None:
    for name, members in (_sglang() | _vllm()).items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)


def _sglang() -> dict[str, dict[str, object]]:
    return {
        "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: True},
        "sglang.kernels.ops.lora.moe.virtual_experts": {"_align_block_size_jit": None},
        "sglang.srt.environ": {"envs": _Off()},
        "sglang.srt.hf_transformers": {"AutoConfig": object},
        "sglang.srt.lora.lora_config": {
            "PRESERVED_LORA_TARGET_NAMES": frozenset(),
            "get_normalized_target_modules": None,
        },
        "sglang.srt.model_executor.forward_batch_info": {"ForwardBatch": object},
        "sglang.srt.utils": {
            "cached_triton_kernel": lambda key: lambda kernel: kernel,
            "get_device_name": torch.cuda.get_device_name,
        },
    }


def _vllm() -> dict[str, dict[str, object]]:
    def to_device(data: object, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.tensor(data, dtype=dtype, device=device)

    hopper = SimpleNamespace(
        is_cuda=lambda: True,
        has_device_capability=lambda level: level <= 90,
        is_device_capability=lambda level: level == 90,
    )
    return {
        "vllm.envs": {
            "VLLM_BATCH_INVARIANT": False,
            "VLLM_LORA_DISABLE_PDL": False,
            "VLLM_LORA_ENABLE_DUAL_STREAM": False,
            "VLLM_TUNED_CONFIG_FOLDER": None,
        },
        "vllm.logger": {"init_logger": lambda name: _Off()},
        "vllm.platforms": {"current_platform": hopper},
        "vllm.triton_utils": {"tl": tl, "triton": triton},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
        "vllm.utils.torch_utils": {
            "async_tensor_h2d": to_device,
            "direct_register_custom_op": _Off(),
        },
    }
