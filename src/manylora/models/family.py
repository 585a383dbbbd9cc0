"""What a file in `families/` declares.

A *family* is the code for one `model_type`. A `Pending` is a linear layer's output, to which the op
that reads it still adds the LoRA term and the bias.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.vision.tower import Tower
from manylora.ops.batch import Batch
from manylora.ops.types import Pending
from manylora.spec.model import ModelSpec


class DecoderLayer(Protocol):
    def __call__(
        self, x: Pending, residual: Tensor | None, batch: Batch
    ) -> tuple[Pending, Tensor | None]:
        """Take the last block's output and the residual stream, and return this layer's two.

        The hidden state is their sum, which the next norm makes on its way. In the first layer, x
        is the embedding and there is no stream yet. A layer that has made the sum itself returns
        that, and no stream.
        """


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # as in config.json
    architecture: str  # the class that config.json may name under "architectures"
    defaults: Mapping[str, Any]  # what transformers assumes where config.json is silent
    read_config: Callable[[ModelConfig], ModelSpec]
    layer: Callable[[LayerBuilder, int], DecoderLayer]  # makes the layer with this index
    tower: Callable[[LayerBuilder], Tower] | None = None  # if its spec has a `vision`
