"""CUDA graphs of the model's layers, one for each `GraphKey`: a padded size and a kind of step.

A graph reads its inputs from the batch buffer, where each key has fixed addresses. So replaying one
takes no arguments: the step's batch has been copied there already.
"""

from collections.abc import Callable

import torch

from manylora.ops.batch import Batch, GraphKey


class Graphs:
    def __init__(self, forward: Callable[[Batch], None], device: torch.device) -> None:
        """`forward` runs the layers, and leaves their output in a buffer at a fixed address."""
        self._forward = forward
        self._graphs: dict[GraphKey, torch.cuda.CUDAGraph] = {}
        self._memory = torch.cuda.graph_pool_handle()  # shared, as only one graph runs at a time
        self._stream = torch.cuda.Stream(device)

    def __contains__(self, key: GraphKey) -> bool:
        return key in self._graphs

    def capture(self, batch: Batch) -> None:
        """The batch must be empty, so that running it writes nothing to the KV cache."""
        graph = torch.cuda.CUDAGraph()
        self._graphs[batch.key] = graph
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._forward(batch)  # compiles and loads the kernels, which a capture may not do
            # NCCL's own threads make CUDA calls meanwhile, which must not break the capture.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            self._forward(batch)
            graph.capture_end()
            graph.replay()  # the first launch uploads the graph, which takes milliseconds
        self._stream.synchronize()

    def replay(self, batch: Batch) -> None:
        self._graphs[batch.key].replay()
