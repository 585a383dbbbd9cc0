"""GLM-4V: four norms in a text layer, M-RoPE, and a tower with rotary and learned positions.

The tower merges a square of patches into each token, whose side is `unit` pixels. A *run* is what
one call of the tower takes: a picture, or a few frames of a video. `sites` describes the tower's
linear layers by *role*, the short name under which `project` runs one with a request's adapters. A
*mark* is the text of the token that holds an image token's place in the prompt.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.families.gemma3 import SandwichNormLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope, with_axes
from manylora.models.vision.config import CLIP_NORMALIZATION, VisionConfig
from manylora.models.vision.resizing import fit_frames, single_tile, square_run
from manylora.models.vision.sites import gated_block_sites
from manylora.models.vision.tower import Project, Tower, swiglu
from manylora.spec.model import LayerSpec, ModelSpec
from manylora.spec.model.names import TensorNames
from manylora.spec.model.shards import Roles, SiteMaker
from manylora.spec.model.vision import RunShape, Size, Tiling, Vision

TOWER = "model.visual"
NORMS = (
    "input_layernorm",
    "post_self_attn_layernorm",
    "post_attention_layernorm",
    "post_mlp_layernorm",
)
TEXT_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 13696,
    "num_hidden_layers": 40,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5,
    "mrope_section": [8, 12, 12],
}
TOWER_DEFAULTS = {
    "depth": 24,
    "hidden_size": 1536,
    "intermediate_size": 13696,
    "num_heads": 12,
    "out_hidden_size": 4096,
    "hidden_act": "silu",
    "image_size": 336,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "rms_norm_eps": 1e-5,
    "image_token_id": 151343,
    "video_token_id": 151344,
}
# Despite their names, these sizes are the least and the most pixels of all frames together.
PICTURE_DEFAULTS = {
    **CLIP_NORMALIZATION,
    "size": {"shortest_edge": 112 * 112, "longest_edge": 28 * 28 * 15000},
}
VIDEO_DEFAULTS = {
    **CLIP_NORMALIZATION,
    "size": {"shortest_edge": 112 * 112, "longest_edge": 28 * 28 * 60000},
}


@dataclass(frozen=True, kw_only=True)
class GlmVision(Vision):
    projector_width: int
    table_side: int  # patches along the side of the table of learned positions
    rope_theta: float
    qkv_bias: bool

    def sites(self, make: SiteMaker) -> Roles:
        roles = gated_block_sites(self, make, f"{TOWER}.blocks", self.qkv_bias, bias=False)
        width = make.mlp_width(self.projector_width)
        merger = f"{TOWER}.merger"
        gate_up = {f"{merger}.gate_proj": width, f"{merger}.up_proj": width}
        roles["projector"] = make.replicated(f"{merger}.proj", self.out, self.out)
        roles["projector.up"] = make.column_parallel(self.out, gate_up)
        roles["projector.down"] = make.row_parallel(f"{merger}.down_proj", width, self.out)
        return roles

    def largest_run(self, max_tokens: int) -> RunShape:
        """The run with the most pixels within `max_tokens`, by which start-up measures memory."""
        assert self.videos
        most_pixels = max(self.pictures.most, self.videos.most)
        return square_run(self, most_pixels // self.frames, max_tokens)

    def tile_picture(self, size: Size, picture_mark: str) -> Tiling:
        resized = fit_frames(self, self.pictures, size, frames=1)
        return single_tile(self, resized, picture_mark)

    def tile_video(
        self, size: Size, frames: int, fps: float, video_mark: str, picture_mark: str
    ) -> Tiling:
        """A video is spelled as pictures, each followed by its time in whole seconds.

        So `video_mark` is not used, and like a picture each run is at 0 on M-RoPE's time axis.
        """
        assert self.videos
        width, height = fit_frames(self, self.videos, size, frames)
        shape = (self.frames, height, width)
        picture = f"<|begin_of_image|>{picture_mark * self.tokens(shape)}<|end_of_image|>"
        first_frames = range(0, frames, self.frames)
        return Tiling(
            text="".join(f"{picture}{int(frame / fps)}" for frame in first_frames),
            shape=shape,
            times=[0] * len(first_frames),
            sizes=[(width, height)],
            resample=self.videos.resample,
        )


def read_vision(config: ModelConfig) -> GlmVision:
    tower = VisionConfig(config.whole, TOWER_DEFAULTS, PICTURE_DEFAULTS, VIDEO_DEFAULTS)
    return GlmVision(
        **tower.common_fields(rotary=True),
        # The config's intermediate_size is the projector's, and not that of the blocks.
        intermediate=tower.size("out_hidden_size"),
        projector_width=tower.size("intermediate_size"),
        norm_eps=float(tower["rms_norm_eps"]),
        table_side=tower.size("image_size") // tower.size("patch_size"),
        rope_theta=tower.rope_theta,
        qkv_bias=bool(tower.get("attention_bias")),
    )


def read_config(config: ModelConfig) -> ModelSpec:
    rope = read_rope(config, config.head_dim, partial=True, interleaved=True)
    layer = LayerSpec(
        attention=config.attention(rope=with_axes(rope, config), qkv_bias=True),
        mlp=config.mlp(fused=True),
        norms=NORMS,
    )
    return config.model(
        [layer] * config.num_layers,
        tied=config.is_tied or config.flag("tie_word_embeddings"),  # the text config may say so
        overflows_float16=True,
        vision=read_vision(config),
        names=TensorNames(tower=("visual",)),
    )


class GlmTower(Tower):
    vision: GlmVision

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        vision = self.vision
        kernel = (vision.hidden, 3, vision.frames, vision.patch, vision.patch)
        self.embed = self.convolution(f"{TOWER}.patch_embed.proj", kernel)
        self.embed_norm = self.rms_norm(f"{TOWER}.post_conv_layernorm")
        table_shape = (vision.table_side**2, vision.hidden)
        self.table = self.weights.tensor(
            f"{TOWER}.embeddings.position_embedding.weight", table_shape
        )
        blocks = [f"{TOWER}.blocks.{index}" for index in range(vision.layers)]
        self.attention_norms = [self.rms_norm(f"{block}.norm1") for block in blocks]
        self.mlp_norms = [self.rms_norm(f"{block}.norm2") for block in blocks]
        self.final_norm = self.rms_norm(f"{TOWER}.post_layernorm")
        kernel_2d = (vision.out, vision.hidden, vision.merge, vision.merge)
        self.downsample = self.convolution(f"{TOWER}.downsample", kernel_2d)
        self.merger_norm = self.layer_norm(f"{TOWER}.merger.post_projection_norm", vision.out, 1e-5)

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        x = self.embed_norm(self.embed(patches))  # [patches, hidden]
        x = x + self._learned_positions(rows, columns)
        rotate = self.rotary(self.coordinates(rows, columns), self.vision.rope_theta)
        for i in range(self.vision.layers):
            qkv = project(f"{i}.qkv", self.attention_norms[i](x))
            x = x + project(f"{i}.o", self.attend(qkv, rotate))
            gate_up = project(f"{i}.up", self.mlp_norms[i](x))
            x = x + project(f"{i}.down", swiglu(gate_up))
        by_token = self.final_norm(x).unflatten(0, (-1, self.vision.merge**2))
        x = self.downsample(by_token.mT.flatten(1))  # the convolution takes channels first
        x = F.gelu(self.merger_norm(project("projector", x)))  # [tokens, out]
        return project("projector.down", swiglu(project("projector.up", x)))

    def _learned_positions(self, rows: int, columns: int) -> Tensor:
        """Stretch the square table of positions over the image: [patches, hidden]."""
        side = self.vision.table_side
        table = self.table.T.reshape(1, -1, side, side).float()
        [stretched] = F.interpolate(table, (rows, columns), mode="bicubic").to(self.table.dtype)
        return self.in_token_order(stretched.permute(1, 2, 0))


FAMILIES = [
    Family(
        model_type="glm4v",
        architecture="Glm4vForConditionalGeneration",
        defaults=TEXT_DEFAULTS,
        read_config=read_config,
        layer=SandwichNormLayer,
        tower=GlmTower,
    )
]
