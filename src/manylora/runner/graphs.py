"""CUDA graphs of the model's layers, one for each shape."""

from collections.abc import Callable

import torch

from manylora.ops.batch import Batch, GraphKey


class Graphs:
    def __init__(self, forward: Callable[[Batch], None], device: torch.device) -> None:
        self._forward = forward
        self._graphs: dict[GraphKey, torch.cuda.CUDAGraph] = {}
        self._memory = torch.cuda.graph_pool_handle()  # shared: only one runs at a time
        self._stream = torch.cuda.Stream(device)

    def capture(self, batch: Batch) -> None:
        """`batch` must be empty, so that the run that loads its kernels changes nothing."""
        graph = self._graphs[batch.key] = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._forward(batch)
            graph.capture_begin(self._memory, "thread_local")  # NCCL has threads that poll
            self._forward(batch)
            graph.capture_end()
            graph.replay()  # the first launch uploads the graph, which takes milliseconds
        self._stream.synchronize()

    def replay(self, batch: Batch) -> None:
        self._graphs[batch.key].replay()
