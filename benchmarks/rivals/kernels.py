"""Each rival's calls for one projection. Their modules can be imported only after `load`."""

from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

Linear = Callable[[Tensor], Tensor]


class SglangDefault:
    """`--lora-backend csgmv`, the default, with its default chunk size."""

    CHUNK = 16

    def __init__(self, token_slots: list[int], ranks: list[int], decode: bool) -> None:
        from sglang.srt.lora.utils import LoRABatchInfo

        chunks = [
            (slot, min(self.CHUNK, count - start))
            for slot, count in enumerate(map(token_slots.count, range(len(ranks))))
            for start in range(0, count, self.CHUNK)
        ]
        self._ranks = ranks
        self._batch = LoRABatchInfo(
            use_cuda_graph=False,
            bs=len(token_slots),
            num_segments=len(chunks),
            seg_indptr=_ints([0, *accumulate(size for _, size in chunks)]),
            weight_indices=_ints(slot for slot, _ in chunks),
            lora_ranks=_ints(ranks),
            scalings=torch.ones(len(ranks), device="cuda"),
            max_len=self.CHUNK,
            seg_lens=None,
            permutation=_ints(sorted(range(len(token_slots)), key=token_slots.__getitem__)),
        )

    def linear(self, weight: Tensor, a: list[Tensor], b: list[Tensor]) -> Linear:
        from sglang.kernels.ops.lora.dense import chunked_sgmv_expand, chunked_sgmv_shrink

        shrink = chunked_sgmv_shrink.chunked_sgmv_lora_shrink_forward
        expand = chunked_sgmv_expand.chunked_sgmv_lora_expand_forward
        down, up, bounds = _join_slices(a, b, self._ranks)
        host_bounds, device_bounds = torch.tensor(bounds), _ints(bounds)
        slices, widest = len(a), max(part.shape[1] for part in b)

        def run(x: Tensor) -> Tensor:
            y = functional.linear(x, weight)
            low = shrink(x, down, self._batch, slices)
            return expand(low, up, self._batch, device_bounds, widest, y, host_bounds)

        return run


class SglangV2:
    """`--lora-backend triton_v2`, which has plans tuned for Hopper and a second stream."""

    def __init__(self, token_slots: list[int], ranks: list[int], decode: bool) -> None:
        from sglang.kernels.ops.lora.common import routing
        from sglang.srt.lora.dense.runner import DenseLoraRunner
        from sglang.srt.lora.utils import Phase
        from sglang.srt.lora.workspace import LoraWorkspace

        routing._LARGE_ROUTE_MIN_PAIRS = 513  # picks the route builder in Triton, not in CUDA
        self._ranks = ranks
        self._runner = DenseLoraRunner(
            LoraWorkspace(), max_loras=len(ranks), device=torch.device("cuda", 0)
        )
        self._runner.begin_batch(
            token_slots=_ints(token_slots),
            lora_ranks=_ints(ranks),
            scalings=torch.ones(len(ranks), device="cuda"),
            num_tokens=len(token_slots),
            phase=Phase.DECODE if decode else Phase.PREFILL,
            graph_mode=True,
            is_prefill_graph=not decode,
        )

    def linear(self, weight: Tensor, a: list[Tensor], b: list[Tensor]) -> Linear:
        from sglang.srt.lora.dense.plan import DenseLoraKind

        down, up, bounds = _join_slices(a, b, self._ranks)

        def run(x: Tensor) -> Tensor:
            plan = self._runner.plan_for(
                DenseLoraKind.LINEAR, up.shape[-1], x.shape[1], bounds[-1], num_tokens=len(x)
            )
            return self._runner.apply(
                x, lambda: functional.linear(x, weight), plan, a=down, b=up, offsets=bounds
            )

        return run


class Vllm:
    """The default shrink and expand."""

    def __init__(self, token_slots: list[int], ranks: list[int], decode: bool) -> None:
        from vllm.lora.ops.triton_ops import utils
        from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta

        # It remembers weights' strides by their address, which an earlier case may have used.
        utils._LORA_A_PTR_DICT.clear()
        utils._LORA_B_PTR_DICT.clear()
        routes = LoRAKernelMeta.make(len(ranks), len(token_slots), "cuda")
        routes.prepare_tensors(_ints(token_slots))
        self._routes = routes.meta_args(len(token_slots), True)

    def linear(self, weight: Tensor, a: list[Tensor], b: list[Tensor]) -> Linear:
        from vllm.lora.ops.triton_ops.lora_expand_op import lora_expand
        from vllm.lora.ops.triton_ops.lora_shrink_op import lora_shrink

        def run(x: Tensor) -> Tensor:
            y = functional.linear(x, weight)
            low = torch.empty(len(a), len(x), a[0].shape[1], dtype=torch.float32, device="cuda")
            lora_shrink(x, a, low, *self._routes, 1.0)
            lora_expand(low, b, y, *self._routes, offset_start=0, add_inputs=True)
            return y

        return run


def _ints(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def _join_slices(
    a: list[Tensor], b: list[Tensor], ranks: list[int]
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """SGLang's A, B and output bounds. A rank-r adapter's slices start at rows 0, r and 2r of A."""
    down = torch.zeros_like(torch.cat(a, 1))
    for slot, rank in enumerate(ranks):
        down[slot, : len(a) * rank] = torch.cat([part[slot, :rank] for part in a])
    return down, torch.cat(b, 1), (0, *accumulate(part.shape[1] for part in b))
