"""Qwen2.5-VL: Qwen2 with M-RoPE, and a tower in which most layers attend within windows.

The tower merges a square of patches into each token, whose side is `unit` pixels. A *run* is what
one call of the tower takes: a picture, or a few frames of a video. `sites` describes the tower's
linear layers by *role*, the short name under which `project` runs one with a request's adapters. A
*mark* is the text of the token that holds an image token's place in the prompt.
"""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.families import qwen2
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.models.rope import read_rope, with_axes
from manylora.models.vision.config import CLIP_NORMALIZATION, VisionConfig
from manylora.models.vision.resizing import fit_area, single_tile, square_run
from manylora.models.vision.sites import gated_block_sites
from manylora.models.vision.tower import Project, Tower, swiglu
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import TensorNames
from manylora.spec.model.shards import Roles, SiteMaker
from manylora.spec.model.vision import RunShape, Size, Tiling, Vision

TOWER = "model.visual"
TEXT_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "mrope_section": [16, 24, 24],
}
TOWER_DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
    "hidden_act": "silu",
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": (7, 15, 23, 31),
    "tokens_per_second": 4,
    "image_token_id": 151655,
    "video_token_id": 151656,
}
# Despite their names, these sizes are the least and the most pixels of one frame.
PICTURE_DEFAULTS = {
    **CLIP_NORMALIZATION,
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
}
VIDEO_DEFAULTS = {
    **CLIP_NORMALIZATION,
    "size": {"shortest_edge": 28 * 28 * 128, "longest_edge": 28 * 28 * 768},
}


@dataclass(frozen=True, kw_only=True)
class QwenVision(Vision):
    rope_theta: float
    window: int  # pixels along a window's side
    full_layers: frozenset[int]  # those that attend over the whole image
    tokens_per_second: float  # how far a second of video moves M-RoPE's time axis

    def sites(self, make: SiteMaker) -> Roles:
        roles = gated_block_sites(self, make, f"{TOWER}.blocks", qkv_bias=True, bias=True)
        merged = self.hidden * self.merge**2
        width = make.mlp_width(merged)
        merger = f"{TOWER}.merger.mlp"
        roles["projector.up"] = make.column_parallel(merged, {f"{merger}.0": width}, bias=True)
        roles["projector.down"] = make.row_parallel(f"{merger}.2", width, self.out, bias=True)
        return roles

    def largest_run(self, max_tokens: int) -> RunShape:
        """The shape of the largest run within `max_tokens`, by which the tower's memory is sized.

        `most` is the processor's limit on pixels, which differs between pictures and videos.
        """
        assert self.videos
        return square_run(self, max(self.pictures.most, self.videos.most), max_tokens)

    def tile_picture(self, size: Size, picture_mark: str) -> Tiling:
        resized = fit_area(self, self.pictures, size, frames=1)
        return single_tile(self, resized, picture_mark)

    def tile_video(
        self, size: Size, frames: int, fps: float, video_mark: str, picture_mark: str
    ) -> Tiling:
        """This family spells a video with `video_mark` alone, so `picture_mark` is not used."""
        assert self.videos
        width, height = fit_area(self, self.videos, size, frames)
        shape = (self.frames, height, width)
        runs = len(range(0, frames, self.frames))
        # In float32, as in transformers, so that the same times are rounded down.
        step = np.float32(self.tokens_per_second) * np.float32(self.frames / fps)
        return Tiling(
            text=video_mark * self.tokens(shape) * runs,
            shape=shape,
            times=[int(np.float32(run) * step) for run in range(runs)],
            sizes=[(width, height)],
            resample=self.videos.resample,
        )


def read_vision(config: ModelConfig) -> QwenVision:
    tower = VisionConfig(config.whole, TOWER_DEFAULTS, PICTURE_DEFAULTS, VIDEO_DEFAULTS)
    return QwenVision(
        **tower.common_fields(rotary=True),
        intermediate=tower.size("intermediate_size"),
        norm_eps=float(tower.get("layer_norm_eps", 1e-6)),
        rope_theta=tower.rope_theta,
        window=tower.size("window_size"),
        full_layers=frozenset(tower["fullatt_block_indexes"]),
        tokens_per_second=float(tower["tokens_per_second"]),
    )


def read_config(config: ModelConfig) -> ModelSpec:
    rope = with_axes(read_rope(config, config.head_dim), config)
    return config.model(
        qwen2.read_layers(config, config.attention(rope=rope, qkv_bias=True)),
        tied=config.is_tied or config.flag("tie_word_embeddings"),  # the text config may say so
        vision=read_vision(config),
        names=TensorNames(tower=("visual",)),
    )


class QwenTower(Tower):
    vision: QwenVision

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        vision = self.vision
        kernel = (vision.hidden, 3, vision.frames, vision.patch, vision.patch)
        self.embed = self.convolution(f"{TOWER}.patch_embed.proj", kernel, bias=False)
        blocks = [f"{TOWER}.blocks.{index}" for index in range(vision.layers)]
        self.attention_norms = [self.rms_norm(f"{block}.norm1") for block in blocks]
        self.mlp_norms = [self.rms_norm(f"{block}.norm2") for block in blocks]
        self.merger_norm = self.rms_norm(f"{TOWER}.merger.ln_q")

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        x = self.embed(patches)  # [patches, hidden]
        coordinates = self.coordinates(rows, columns)
        rotate = self.rotary(coordinates, self.vision.rope_theta)
        windows = self._windows(coordinates, columns)
        for i in range(self.vision.layers):
            qkv = project(f"{i}.qkv", self.attention_norms[i](x))
            context = self.attend(qkv, rotate, None if i in self.vision.full_layers else windows)
            x = x + project(f"{i}.o", context)
            gate_up = project(f"{i}.up", self.mlp_norms[i](x))
            x = x + project(f"{i}.down", swiglu(gate_up))
        merged = self.merge_patches(self.merger_norm(x))  # [tokens, merge * merge * hidden]
        return project("projector.down", F.gelu(project("projector.up", merged)))

    def _windows(self, coordinates: Tensor, columns: int) -> list[Tensor]:
        """The patches' indices by window: a tensor [windows, patches] for each size of window.

        There are four sizes at most, as those at the right and the bottom edge may be smaller.
        """
        side = self.vision.window // self.vision.unit * self.vision.merge  # in patches
        window_row, window_column = (coordinates // side).T
        window = window_row * columns + window_column  # [patches]
        order = window.argsort(stable=True)
        sizes = window.bincount()[window[order]]  # of each patch's window, in that order
        return [order[sizes == size].view(-1, size) for size in sizes.unique().tolist()]


FAMILIES = [
    Family(
        model_type="qwen2_5_vl",
        architecture="Qwen2_5_VLForConditionalGeneration",
        defaults=TEXT_DEFAULTS,
        read_config=read_config,
        layer=LlamaLayer,
        tower=QwenTower,
    )
]
