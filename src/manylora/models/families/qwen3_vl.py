"""Qwen3-VL, dense or with experts: Qwen3 with interleaved M-RoPE, and a tower with DeepStack.

The tower merges a square of patches into each token, whose side is `unit` pixels. With *DeepStack*,
a few of its blocks have a merger too, whose features are added to the image's tokens after the text
model's first layers.

A *run* is what one call of the tower takes: a picture, or a few frames of a video. `sites`
describes the tower's linear layers by *role*, the short name under which `project` runs one with a
request's adapters. A *mark* is the text of the token that holds an image token's place in a prompt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.families import qwen2_5_vl, qwen3
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope, with_interleaved_axes
from manylora.models.vision.config import Fields, VisionConfig
from manylora.models.vision.resizing import fit_area, fit_frames, single_tile, square_run
from manylora.models.vision.sites import head_dimensions
from manylora.models.vision.tower import Project, Tower
from manylora.spec.errors import ModelError
from manylora.spec.model import AttentionSpec, LayerSpec, ModelSpec
from manylora.spec.model.names import TensorNames
from manylora.spec.model.shards import Roles, SiteMaker
from manylora.spec.model.vision import RunShape, Size, Tiling, Vision

TOWER = "model.visual"
VISION_START = "<|vision_start|>"
VISION_END = "<|vision_end|>"
TEXT_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "mrope_section": [24, 20, 20],
}
DENSE_DEFAULTS = TEXT_DEFAULTS | {"head_dim": 128, "num_key_value_heads": 32}
SPARSE_DEFAULTS = TEXT_DEFAULTS | {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
TOWER_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "out_hidden_size": 3584,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
    "image_token_id": 151655,
    "video_token_id": 151656,
}
VIDEO_DEFAULTS = {
    "image_mean": 0.5,
    "image_std": 0.5,
    "resample": 3,
    # Despite their names, these sizes are the least and the most pixels of all frames together.
    "size": {"shortest_edge": 32 * 32 * 128, "longest_edge": 32 * 32 * 768},
    "max_video_tokens": 768,  # of one run, if `cap_pixels_per_frame` is set
}


@dataclass(frozen=True, kw_only=True)
class Qwen3Vision(Vision):
    table_side: int  # patches along the side of the table of learned positions
    rope_theta: float
    max_run_tokens: int | None  # of a video, if its processor limits each run as well as the whole

    @property
    def mergers(self) -> dict[str, str]:
        """The mergers' paths by their roles: the last block's, and then DeepStack's."""
        paths = {"projector": f"{TOWER}.merger"}
        for index, block in enumerate(self.deepstack_blocks):
            paths[f"{block}.deepstack"] = f"{TOWER}.deepstack_merger_list.{index}"
        return paths

    def sites(self, make: SiteMaker) -> Roles:
        def mlp(role: str, path: str, inputs: int, intermediate: int, outputs: int) -> Roles:
            width = make.mlp_width(intermediate)
            up = make.column_parallel(inputs, {f"{path}.linear_fc1": width}, bias=True)
            down = make.row_parallel(f"{path}.linear_fc2", width, outputs, bias=True)
            return {f"{role}.up": up, f"{role}.down": down}

        heads = head_dimensions(self, make)
        qkv = dict.fromkeys("qkv", heads)
        hidden = self.hidden
        roles = {}
        for i in range(self.layers):
            block = f"{TOWER}.blocks.{i}"
            fused = f"{block}.attn.qkv"
            roles[f"{i}.qkv"] = make.column_parallel(hidden, qkv, bias=True, fused=fused)
            roles[f"{i}.o"] = make.row_parallel(f"{block}.attn.proj", heads, hidden, bias=True)
            roles |= mlp(str(i), f"{block}.mlp", hidden, self.intermediate, hidden)
        merged = hidden * self.merge**2
        for role, path in self.mergers.items():
            roles |= mlp(role, path, merged, merged, self.out)
        return roles

    def largest_run(self, max_tokens: int) -> RunShape:
        """The worst case, for measuring memory: a picture, or a video that is a single run."""
        assert self.videos
        most_pixels = max(self.pictures.most, self.videos.most // self.frames)
        return square_run(self, most_pixels, max_tokens)

    def tile_picture(self, size: Size, picture_mark: str) -> Tiling:
        resized = fit_area(self, self.pictures, size, frames=1)
        return single_tile(self, resized, picture_mark)

    def tile_video(
        self, size: Size, frames: int, fps: float, video_mark: str, picture_mark: str
    ) -> Tiling:
        """Each run is spelled like a picture, after the time midway through its frames."""
        width, height = self._resize_video(size, frames)
        shape = (self.frames, height, width)
        run = f"{VISION_START}{video_mark * self.tokens(shape)}{VISION_END}"
        texts = []
        for first in range(0, frames, self.frames):
            last = min(first + self.frames, frames) - 1
            seconds = (first / fps + last / fps) / 2
            texts.append(f"<{seconds:.1f} seconds>{run}")
        assert self.videos
        return Tiling(
            text="".join(texts),
            replaced_wrapper=(VISION_START, VISION_END),
            shape=shape,
            times=[0] * len(texts),
            sizes=[(width, height)],
            resample=self.videos.resample,
        )

    def _resize_video(self, size: Size, frames: int) -> Size:
        """The size of a video's frames, within the limit on the pixels of all frames together.

        `max_run_tokens` also caps each frame, so that a short clip does not spend that whole limit
        on its few frames. The floor of 5% above the minimum is that of transformers' processor.
        """
        assert self.videos
        most = self.videos.most
        if self.max_run_tokens is not None:
            per_frame = min(self.max_run_tokens * self.unit**2, most // frames)
            most = max(per_frame, int(self.videos.least * 1.05)) * frames
        return fit_frames(self, replace(self.videos, most=most, shared=None), size, frames)


def read_vision(config: ModelConfig, defaults: Fields, has_deepstack: bool) -> Qwen3Vision:
    """Read the tower's config. Qwen3.5 has this tower too, with its own ids and no DeepStack."""
    tower = VisionConfig(config.whole, defaults, qwen2_5_vl.PICTURE_DEFAULTS, VIDEO_DEFAULTS)
    videos = tower.videos
    assert videos is not None
    for key in ("min_pixels", "max_pixels"):  # this video processor goes by `size` alone
        videos.pop(key, None)
    common = tower.common_fields(rotary=True)

    blocks = list(tower["deepstack_visual_indexes"]) if has_deepstack else []
    if blocks != [block for block in range(common["layers"]) if block in blocks]:
        raise ModelError(
            f"vision_config: deepstack_visual_indexes is {blocks}, which are not some of the "
            f"tower's {common['layers']} blocks in ascending order."
        )
    positions = tower.size("num_position_embeddings")
    if math.isqrt(positions) ** 2 != positions:
        raise ModelError(f"vision_config: num_position_embeddings is {positions}, not a square.")
    caps_runs = videos.get("cap_pixels_per_frame")
    return Qwen3Vision(
        **common,
        intermediate=tower.size("intermediate_size"),
        norm_eps=1e-6,
        deepstack_blocks=tuple(blocks),
        table_side=math.isqrt(positions),
        rope_theta=tower.rope_theta,
        max_run_tokens=int(videos["max_video_tokens"]) if caps_runs else None,
    )


def read_attention(config: ModelConfig) -> AttentionSpec:
    rope = with_interleaved_axes(read_rope(config, config.head_dim), config)
    return replace(qwen3.read_attention(config), rope=rope)


def with_tower(config: ModelConfig, layers: Sequence[LayerSpec]) -> ModelSpec:
    """The spec of the whole model: these text layers, and the vision tower."""
    # The published checkpoints store experts as [experts, inputs, outputs], as transformers 4 did.
    # Version 5 has them transposed and reads both forms, so the hidden size tells which a file has.
    names = TensorNames(tower=("visual",), either_way_stacks_hidden=config.size("hidden_size"))
    vision = read_vision(config, TOWER_DEFAULTS, has_deepstack=True)
    return config.model(layers, vision=vision, names=names)


def read_dense(config: ModelConfig) -> ModelSpec:
    layer = LayerSpec(attention=read_attention(config), mlp=config.mlp())
    return with_tower(config, [layer] * config.num_layers)


def read_sparse(config: ModelConfig) -> ModelSpec:
    config.one_of("norm_topk_prob", True)  # transformers normalizes whatever this field says
    config["norm_topk_prob"] = True
    attention = read_attention(config)
    layers = [LayerSpec(attention=attention, mlp=mlp) for mlp in qwen3.read_sparse_mlps(config)]
    return with_tower(config, layers)


class Qwen3Tower(Tower):
    vision: Qwen3Vision

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        vision = self.vision
        kernel = (vision.hidden, 3, vision.frames, vision.patch, vision.patch)
        self.embed = self.convolution(f"{TOWER}.patch_embed.proj", kernel)
        table_shape = (vision.table_side**2, vision.hidden)
        self.table = self.weights.tensor(f"{TOWER}.pos_embed.weight", table_shape)
        blocks = [f"{TOWER}.blocks.{index}" for index in range(vision.layers)]
        self.attention_norms = [self.layer_norm(f"{block}.norm1") for block in blocks]
        self.mlp_norms = [self.layer_norm(f"{block}.norm2") for block in blocks]
        # The last merger normalizes each patch, and DeepStack's normalize a token's patches as one.
        last_merger, *deepstack_mergers = vision.mergers.values()
        self.merger_norm = self.layer_norm(f"{last_merger}.norm")
        self.deepstack_norms = {
            block: self.layer_norm(f"{merger}.norm", vision.hidden * vision.merge**2)
            for block, merger in zip(vision.deepstack_blocks, deepstack_mergers, strict=True)
        }

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        def merger(role: str, tokens: Tensor) -> Tensor:
            return project(f"{role}.down", F.gelu(project(f"{role}.up", tokens)))  # [tokens, out]

        x = self.embed(patches) + self._learned_positions(rows, columns)  # [patches, hidden]
        rotate = self.rotary(self.coordinates(rows, columns), self.vision.rope_theta)
        deepstack = []
        for i in range(self.vision.layers):
            qkv = project(f"{i}.qkv", self.attention_norms[i](x))
            x = x + project(f"{i}.o", self.attend(qkv, rotate))
            up = project(f"{i}.up", self.mlp_norms[i](x))
            x = x + project(f"{i}.down", F.gelu(up, approximate="tanh"))
            if i in self.deepstack_norms:
                normed = self.deepstack_norms[i](self.merge_patches(x))
                deepstack.append(merger(f"{i}.deepstack", normed))
        embeddings = merger("projector", self.merge_patches(self.merger_norm(x)))
        return torch.cat([embeddings, *deepstack], 1)

    def _learned_positions(self, rows: int, columns: int) -> Tensor:
        """Stretch the square table of positions over the image: [patches, hidden]."""
        side = self.vision.table_side
        table = self.table.T.reshape(1, -1, side, side).float()
        [stretched] = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        return self.in_token_order(stretched.to(self.table.dtype).permute(1, 2, 0))


FAMILIES = [
    Family(
        model_type="qwen3_vl",
        architecture="Qwen3VLForConditionalGeneration",
        defaults=DENSE_DEFAULTS,
        read_config=read_dense,
        layer=LlamaLayer,
        tower=Qwen3Tower,
    ),
    Family(
        model_type="qwen3_vl_moe",
        architecture="Qwen3VLMoeForConditionalGeneration",
        defaults=SPARSE_DEFAULTS,
        read_config=read_sparse,
        layer=LlamaLayer,
        tower=Qwen3Tower,
    ),
]
