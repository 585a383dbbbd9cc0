"""Per-layer embeddings: a second table, which has a short vector for each token and each layer.

Every rank holds all of it, and all of the small matrices that go with it.
"""

from dataclasses import dataclass

from manylora.spec.model.names import LAYERS, PER_LAYER
from manylora.spec.model.shards import Roles, SiteMaker

PER_LAYER_TABLE = "model.embed_tokens_per_layer"  # no adapter may change it
# Both are RMSNorms. The model has one of the first, and each layer has one of the second.
MODEL_NORM = f"{PER_LAYER}projection_norm"
LAYER_NORM = "post_per_layer_input_norm"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddingsSpec:
    vocab: int  # the table's rows
    width: int  # of one layer's vector

    def sites(self, make: SiteMaker, index: int, layers: int, hidden: int) -> Roles:
        """Describe one layer's linear layers. The projection for all layers goes with layer 0."""
        path = f"{LAYERS}{index}"
        roles = {}
        if index == 0:
            module = f"{PER_LAYER}model_projection"
            roles["per_layer_inputs"] = make.replicated(module, hidden, layers * self.width)
        gate = f"{path}.per_layer_input_gate"
        roles["per_layer_gate"] = make.replicated(gate, hidden, self.width)
        roles["per_layer_out"] = make.replicated(f"{path}.per_layer_projection", self.width, hidden)
        return roles

    def norm_sizes(self, layers: int, hidden: int) -> dict[str, int]:
        """The widths of the RMSNorms that these embeddings add to the model, by canonical name.

        Each is registered as a `Norm`, so that an adapter can replace its weight.
        """
        sizes = {f"{LAYERS}{index}.{LAYER_NORM}": hidden for index in range(layers)}
        return sizes | {MODEL_NORM: self.width}
