"""Gemma 3: a norm before and after each block, and five sliding layers to each full one.

The multimodal checkpoints add a SigLIP tower, which sees a picture stretched to a square. A token
is the mean of a square of its patches. A *mark* is the text of the token that holds an image
token's place in the prompt.
"""

import math
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import FULL, SLIDING, ModelConfig
from manylora.models.family import Family
from manylora.models.rope import read_rope_of_layer_type
from manylora.models.vision.config import VisionConfig, require
from manylora.models.vision.siglip import SiglipTower, siglip_sites
from manylora.models.vision.tower import Project
from manylora.ops.batch import Batch
from manylora.ops.types import Pending
from manylora.spec.errors import ModelError, RequestError
from manylora.spec.model import LayerSpec, ModelSpec
from manylora.spec.model.names import TensorNames
from manylora.spec.model.shards import Roles, SiteMaker
from manylora.spec.model.vision import RunShape, Size, Tiling, Vision

# The published multimodal configs leave out even some of the sizes.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)
TOWER_MODULES = ("vision_tower", "multi_modal_projector")
TOWER = "model.vision_tower"
PROJECTOR = "model.multi_modal_projector"
BEFORE_IMAGE = "<start_of_image>"
AFTER_IMAGE = "<end_of_image>"
TOWER_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 16,
    "mm_tokens_per_image": 256,
    "image_token_index": 262144,
}
PICTURE_DEFAULTS = {"image_mean": 0.5, "image_std": 0.5, "resample": 2}


def read_config(config: ModelConfig) -> ModelSpec:
    # Each of these refuses a config.json that has another value.
    config.one_of("hidden_activation", "gelu_pytorch_tanh")
    config.one_of("use_bidirectional_attention", False)
    config.one_of("attn_logit_softcapping", None)
    config.one_of("final_logit_softcapping", None)

    head_dim = config.head_dim
    global_rope = read_rope_of_layer_type(config, head_dim, FULL, config["rope_theta"])
    local_rope = read_rope_of_layer_type(config, head_dim, SLIDING, config["rope_local_base_freq"])
    full_attention = config.attention(
        rope=global_rope,
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        bidirectional_images=True,
        qk_norm="head",
        **config.attention_biases(),
    )
    mlp = config.mlp(function="gelu_tanh")

    def slides(index: int) -> bool:
        return (index + 1) % config.size("sliding_window_pattern") != 0

    layers = []
    for attention in config.with_windows(full_attention, slides):
        if attention.window:
            attention = replace(attention, rope=local_rope)
        layers.append(LayerSpec(attention=attention, mlp=mlp, norms=NORMS))
    return config.model(
        layers,
        norm_offset=1.0,  # its norms multiply by 1 + weight
        embedding_scale=config.size("hidden_size") ** 0.5,
        overflows_float16=True,
        names=TensorNames(unused=TOWER_MODULES),
    )


class SandwichNormLayer:
    """Each block's output is normed too, before it joins the residual stream."""

    def __init__(self, build: LayerBuilder, index: int) -> None:
        before_attention, after_attention, before_mlp, after_mlp = build.norm_paths(index)
        self.attention = build.attention(index)
        self.mlp = build.mlp(index)
        self.attention_norm = build.norm(before_attention, before=self.attention)
        self.attention_output_norm = build.norm(after_attention)
        self.mlp_norm = build.norm(before_mlp, before=self.mlp)
        self.mlp_output_norm = build.norm(after_mlp)

    def __call__(self, x: Pending, residual: Tensor | None, batch: Batch) -> tuple[Pending, Tensor]:
        normed, residual = self.attention_norm(x, residual)
        x = self.attention_output_norm.of_output(self.attention(normed, batch))
        normed, residual = self.mlp_norm(x, residual)
        return self.mlp_output_norm.of_output(self.mlp(normed, batch)), residual


@dataclass(frozen=True, kw_only=True)
class Gemma3Vision(Vision):
    side: int  # pixels along the square's side
    pan_and_scan: bool  # whether the processor's settings ask for crops of a long picture too

    def sites(self, make: SiteMaker) -> Roles:
        """The projector is a bare parameter and no linear layer, so adapters leave it alone."""
        return siglip_sites(self, make, TOWER)

    def largest_run(self, max_tokens: int) -> RunShape:
        """Return the frames, height and width of the tower's largest input, to measure memory.

        Every picture gets the same size, so `max_tokens` makes no difference.
        """
        return (1, self.side, self.side)

    def tile_picture(self, size: Size, picture_mark: str) -> Tiling:
        if self.pan_and_scan:
            raise RequestError(
                "this model's image processor sets do_pan_and_scan, which is not supported. Set it "
                "to false in the model's folder.",
                "messages",
            )
        shape = (1, self.side, self.side)
        return Tiling(
            text=f"\n\n{BEFORE_IMAGE}{picture_mark * self.tokens(shape)}{AFTER_IMAGE}\n\n",
            shape=shape,
            times=[0],
            sizes=[(self.side, self.side)],
            resample=self.pictures.resample,
        )


def read_vision(config: ModelConfig) -> Gemma3Vision:
    tower = VisionConfig(config.whole, TOWER_DEFAULTS, PICTURE_DEFAULTS, video_defaults=None)
    side = tower.size("image_size")
    square = {"height": side, "width": side}
    require("size for pictures", tower.pictures.get("size", square), square)
    tokens = tower.size("mm_tokens_per_image")
    tokens_across = math.isqrt(tokens)
    merge, left_over = divmod(side, tower.size("patch_size") * tokens_across)
    if left_over or tokens_across**2 != tokens:
        raise ModelError(
            f"config.json: mm_tokens_per_image is {tokens}, but the vision tower's patches do not "
            "make so many equal squares."
        )
    # These three are restated in the fields that other families' configs have.
    tower["pooling_kernel_size"] = merge
    tower.setdefault("image_token_id", tower["image_token_index"])
    tower.pictures["size"] = {"longest_edge": side}
    fields = tower.common_fields(rotary=False)
    fields["out"] = config.size("hidden_size")
    return Gemma3Vision(
        **fields,
        intermediate=tower.size("intermediate_size"),
        norm_eps=float(tower.get("layer_norm_eps", 1e-6)),
        picture_placeholder=BEFORE_IMAGE,
        bidirectional=True,
        side=side,
        pan_and_scan=bool(tower.pictures.get("do_pan_and_scan")),
    )


def read_multimodal_config(config: ModelConfig) -> ModelSpec:
    model = read_config(config)
    if config.whole.get("vision_config") is None:
        return model
    names = TensorNames(
        # The published files have a level that transformers' own model no longer has.
        renames=((r"\.vision_tower\.vision_model\.", ".vision_tower."),),
        tower=TOWER_MODULES,
        unused=("vision_tower.head",),  # SigLIP's own pooling, if the config has it built
    )
    return replace(model, vision=read_vision(config), names=names)


class Gemma3Tower(SiglipTower):
    def __init__(self, build: LayerBuilder) -> None:
        vision = build.model.vision
        assert isinstance(vision, Gemma3Vision)
        super().__init__(build, TOWER, vision.side)
        stored = self.weights.reader.float32(f"{PROJECTOR}.mm_soft_emb_norm.weight", vision.hidden)
        self.norm_weight = self.weights.keep(1 + stored)
        shape = (vision.hidden, vision.out)
        self.projection = self.weights.tensor(f"{PROJECTOR}.mm_input_projection_weight", shape)

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        """Turn a picture's patches into its tokens' features. Their grid is always the same.

        `project` runs one of the encoder's linear layers with the request's adapters.
        """
        pooled = self.pool_patches(self.encode(patches, project))  # [tokens, hidden]
        vision = self.vision
        normed = F.rms_norm(pooled.float(), [vision.hidden], self.norm_weight, vision.norm_eps)
        return normed.to(pooled.dtype) @ self.projection


FAMILIES = [
    Family(
        model_type="gemma3_text",
        architecture="Gemma3ForCausalLM",
        defaults=DEFAULTS,
        read_config=read_config,
        layer=SandwichNormLayer,
    ),
    Family(
        model_type="gemma3",
        architecture="Gemma3ForConditionalGeneration",
        defaults=DEFAULTS,
        read_config=read_multimodal_config,
        layer=SandwichNormLayer,
        tower=Gemma3Tower,
    ),
]
