"""A model as a list of layers, each with a spec of its own."""

from dataclasses import dataclass, field

from manylora.spec.model.blocks import AttentionSpec, ExpertsSpec, LatentAttentionSpec, MLPSpec
from manylora.spec.model.names import TensorNames
from manylora.spec.model.per_layer_embeddings import PerLayerEmbeddingsSpec
from manylora.spec.model.quantization import Quantization
from manylora.spec.model.recurrent import RecurrentSpec
from manylora.spec.model.rope import Rope
from manylora.spec.model.traced import TracedModel
from manylora.spec.model.vision import Vision


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer's parts. How they are wired together is up to the family's layer class.

    A family whose layer needs further numbers adds them in a subclass.
    """

    # A layer mixes tokens by attention, or by a recurrent block, or not at all.
    attention: AttentionSpec | LatentAttentionSpec | None = None
    recurrent: RecurrentSpec | None = None
    mlp: MLPSpec | ExpertsSpec | None = None
    # The layer's RMSNorms over the hidden state, by their names in the checkpoint, in order of use.
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A base model's sizes and layers, as read from its config.json.

    Layers may differ, but a family must give all layers with experts the same number and size of
    them, since callers take `experts` to describe every such layer.
    """

    family: str  # the model_type in config.json
    vocab: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    context: int  # the longest sequence that it was made for
    norm_eps: float
    norm_offset: float = 0.0  # added to the stored weights of norms; see `norm_offset_of`
    tied: bool  # whether the LM head is the embedding
    embedding_scale: float = 1.0
    per_layer_embeddings: PerLayerEmbeddingsSpec | None = None
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None  # a scaled logit x becomes cap * tanh(x / cap)
    names: TensorNames = field(default_factory=TensorNames)
    vision: Vision | None = None
    dtype: str | None  # what the checkpoint says that it holds
    overflows_float16: bool = False  # whether its activations are known to exceed that range
    quantization: Quantization | None = None
    # Set if transformers' own code runs the model. `layers` then only describe its attention.
    traced: TracedModel | None = None

    @property
    def experts(self) -> ExpertsSpec | None:
        """The experts of the first layer that has any, or None."""
        mlps = (layer.mlp for layer in self.layers)
        return next((mlp for mlp in mlps if isinstance(mlp, ExpertsSpec)), None)

    @property
    def expert_layers(self) -> list[int]:
        return [i for i, layer in enumerate(self.layers) if isinstance(layer.mlp, ExpertsSpec)]

    @property
    def attentions(self) -> dict[int, AttentionSpec | LatentAttentionSpec]:
        """Each attending layer's attention, by the layer's index. There is at least one."""
        return {i: layer.attention for i, layer in enumerate(self.layers) if layer.attention}

    @property
    def first_attention(self) -> AttentionSpec | LatentAttentionSpec:
        return next(iter(self.attentions.values()))

    @property
    def rope(self) -> Rope:
        """The first attention's. With LongRoPE or M-RoPE, a family must give it to all layers.

        The engine switches frequencies, and fills M-RoPE's table, by this one alone.
        """
        return self.first_attention.rope

    def norm_offset_of(self, path: str) -> float:
        """What is added to one norm's stored weight. Norms within recurrent blocks get nothing."""
        blocks = {layer.recurrent.module for layer in self.layers if layer.recurrent}
        return self.norm_offset if blocks.isdisjoint(path.split(".")) else 0.0

    @property
    def gpu_dtype(self) -> str:
        """What `--dtype auto` means on a GPU."""
        if self.dtype == "float16" and not self.overflows_float16:
            return "float16"
        return "bfloat16"
