"""Gemma 4's vision tower. It takes a picture whole, at its own aspect ratio, and a video by frames.

A token is the mean of a square of patches. A *run* is what one call of the tower takes: a picture
or one frame. `sites` describes the tower's linear layers by *role*, the short name under which
`project` runs one with a request's adapters. A *mark* is the text of the token that holds an image
token's place in the prompt.

In the E-series each linear layer of a block is *clipped*: its input and its output are clamped to
stored bounds. An adapter's term is added between the two, as PEFT adds it.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.families.gemma3 import NORMS
from manylora.models.vision.config import VisionConfig, require
from manylora.models.vision.resizing import square_run
from manylora.models.vision.sites import head_dimensions
from manylora.models.vision.tower import Function, Project, Tower, attention
from manylora.spec.errors import ModelError
from manylora.spec.model.shards import Roles, SiteMaker
from manylora.spec.model.vision import Resizing, RunShape, Size, Tiling, Vision

MODULES = ("vision_tower", "embed_vision")
TOWER = "model.vision_tower"
BLOCKS = f"{TOWER}.encoder.layers"
#: A block's linear layers, by role. Each has bounds of its own, so none are fused.
PROJECTIONS = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
BEFORE_IMAGE = "<|image>"
AFTER_IMAGE = "<image|>"
TOWER_DEFAULTS = {
    "num_hidden_layers": 16,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
    "image_token_id": 258880,
    "audio_token_id": 258881,
    "video_token_id": 258884,
}
PICTURE_DEFAULTS = {
    "do_normalize": False,
    "image_mean": 0.0,
    "image_std": 1.0,
    "resample": 3,
    "max_soft_tokens": 280,
}
VIDEO_DEFAULTS = PICTURE_DEFAULTS | {"do_normalize": True, "max_soft_tokens": 70}


@dataclass(frozen=True, kw_only=True)
class Gemma4Vision(Vision):
    """Its limits on resizing count the pixels of one picture or frame."""

    positions: int  # rows in the table of learned positions, for each of the two axes
    rope_theta: float
    clipped: bool
    standardized: bool  # whether a stored shift and scale are applied to the pooled patches

    @property
    def most_pixels(self) -> int:
        assert self.videos
        return max(self.pictures.most, self.videos.most)

    def sites(self, make: SiteMaker) -> Roles:
        heads = head_dimensions(self, make)
        width = make.mlp_width(self.intermediate)
        hidden = self.hidden
        embed = f"{TOWER}.patch_embedder.input_proj"
        roles = {"embed": make.replicated(embed, 3 * self.patch**2, hidden)}
        for i in range(self.layers):
            for role, projection in PROJECTIONS.items():
                module = f"{BLOCKS}.{i}.{projection}.linear"
                divided = heads if projection.startswith("self_attn") else width
                if role in ("o", "down"):
                    roles[f"{i}.{role}"] = make.row_parallel(module, divided, hidden)
                else:
                    roles[f"{i}.{role}"] = make.column_parallel(hidden, {module: divided})
        projector = "model.embed_vision.embedding_projection"
        roles["projector"] = make.replicated(projector, hidden, self.out)
        return roles

    def largest_run(self, max_tokens: int) -> RunShape:
        """A shape with as many pixels as any run, on which the tower's memory is measured."""
        return square_run(self, self.most_pixels, max_tokens)

    def tile_picture(self, size: Size, picture_mark: str) -> Tiling:
        return self._one_run(self.pictures, size, picture_mark)

    def tile_video(
        self, size: Size, frames: int, fps: float, video_mark: str, picture_mark: str
    ) -> Tiling:
        """Each frame is spelt as a picture is, after its time in minutes and seconds.

        `times` are positions on M-RoPE's time axis. Gemma 4 has no M-RoPE, so they are all 0.
        """
        assert self.videos
        frame = self._one_run(self.videos, size, video_mark)
        spelt = []
        for index in range(frames):
            minutes, seconds = divmod(int(index / fps), 60)
            spelt.append(f"{minutes:02}:{seconds:02} {frame.text}")
        return replace(frame, text=" ".join(spelt), times=[0] * frames)

    def _one_run(self, limits: Resizing, size: Size, mark: str) -> Tiling:
        """Size a picture or frame to whole tokens, each `unit` pixels wide, and spell those."""
        across, down = self._token_grid(limits.most, size)
        resized = (across * self.unit, down * self.unit)
        return Tiling(
            text=BEFORE_IMAGE + mark * (across * down) + AFTER_IMAGE,
            shape=(1, down * self.unit, across * self.unit),
            times=[0],
            sizes=[resized],
            resample=limits.resample,
        )

    def _token_grid(self, pixels: int, size: Size) -> tuple[int, int]:
        """The tokens across and down, once a picture is scaled up or down to so many pixels."""
        width, height = size
        scale = math.sqrt(pixels / (width * height))
        across = math.floor(scale * width / self.unit)
        down = math.floor(scale * height / self.unit)
        # A very thin picture gets a single row or column.
        most_tokens = pixels // self.unit**2
        if down == 0:
            return min(width // height, most_tokens), 1
        if across == 0:
            return 1, min(height // width, most_tokens)
        return across, down


def read_vision(config: ModelConfig) -> Gemma4Vision:
    tower = VisionConfig(config.whole, TOWER_DEFAULTS, PICTURE_DEFAULTS, VIDEO_DEFAULTS)
    fields = tower.common_fields(rotary=True)
    fields["out"] = config.size("hidden_size")
    # The model itself turns the processor's value x into 2x - 1. That is folded into the scaling.
    pairs = list(zip(fields["mean"], fields["deviation"], strict=True))
    fields["mean"] = tuple(mean + deviation / 2 for mean, deviation in pairs)
    fields["deviation"] = tuple(deviation / 2 for _, deviation in pairs)
    # As in transformers, the text model looks these tokens' embeddings up as the pad token's.
    placeholders = (fields["image_token"], fields["video_token"], int(tower["audio_token_id"]))
    pad_token = config.get("pad_token_id") or 0
    rope = tower.get("rope_parameters") or {}
    vision = Gemma4Vision(
        **fields,
        intermediate=tower.size("intermediate_size"),
        norm_eps=float(tower.get("rms_norm_eps", 1e-6)),
        bidirectional=config.get("use_bidirectional_attention") == "vision",
        embedded_as=tuple((token, int(pad_token)) for token in placeholders),
        positions=tower.size("position_embedding_size"),
        rope_theta=float(rope.get("rope_theta", 100.0)),
        clipped=bool(tower.get("use_clipped_linears")),
        standardized=bool(tower.get("standardize")),
    )
    if rope.get("rope_type", "default") != "default":  # transformers reads "default" as "axial"
        require("rope_type", rope["rope_type"], "axial")
    require("num_key_value_heads", tower["num_key_value_heads"], vision.heads)
    require("head_dim", tower["head_dim"], vision.head_dim)
    longest_side = vision.most_pixels // vision.unit**2 * vision.merge  # in patches
    if longest_side > vision.positions:
        raise ModelError(
            f"the processor's max_soft_tokens allows a picture of {longest_side} patches in a row, "
            f"but the vision tower's position_embedding_size is {vision.positions}."
        )
    return vision


class Gemma4Tower(Tower):
    vision: Gemma4Vision

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        vision = self.vision
        table = f"{TOWER}.patch_embedder.position_embedding_table"
        self.positions = self.weights.tensor(table, (2, vision.positions, vision.hidden))
        blocks = [f"{BLOCKS}.{index}" for index in range(vision.layers)]
        self.norms = [[self.rms_norm(f"{block}.{name}") for name in NORMS] for block in blocks]
        self.head_norms = [
            [self.rms_norm(f"{block}.self_attn.{x}_norm", vision.head_dim) for x in "qk"]
            for block in blocks
        ]
        self.clamps: dict[str, tuple[Function, Function]] = {}  # of input and output, by role
        for index, block in enumerate(blocks if vision.clipped else ()):
            for role, projection in PROJECTIONS.items():
                clamp_input = self._read_clamp(f"{block}.{projection}.input")
                clamp_output = self._read_clamp(f"{block}.{projection}.output")
                self.clamps[f"{index}.{role}"] = (clamp_input, clamp_output)
        if vision.standardized:
            read = partial(self.weights.reader.float32, size=vision.hidden)
            self.shift = self.weights.keep(read(f"{TOWER}.std_bias"))
            self.scale = self.weights.keep(read(f"{TOWER}.std_scale"))

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        vision = self.vision
        by_pixel = patches.unflatten(1, (3, -1)).mT.flatten(1)  # each pixel's channels together
        coordinates = self.coordinates(rows, columns).flip(1)  # [patches, (column, row)]
        learned = self.positions[0, coordinates[:, 0]] + self.positions[1, coordinates[:, 1]]
        x = project("embed", by_pixel) + learned  # [patches, hidden]
        rotate = self._axial_rotary(coordinates)
        for index in range(vision.layers):
            x = self._block(index, x, rotate, project)

        # The scaled means can exceed float16's range until they are standardized.
        pooled = self.pool_patches(x).float() * vision.hidden**0.5  # [tokens, hidden]
        if vision.standardized:
            pooled = (pooled - self.shift) * self.scale
        return project("projector", self._unweighted_norm(pooled).to(x.dtype))

    def _block(self, index: int, x: Tensor, rotate: Function, project: Project) -> Tensor:
        """Attention and a gated MLP, with a norm before and after each."""

        def linear(name: str, inputs: Tensor) -> Tensor:
            role = f"{index}.{name}"
            if not self.vision.clipped:
                return project(role, inputs)
            clamp_input, clamp_output = self.clamps[role]
            return clamp_output(project(role, clamp_input(inputs)))

        before_attention, after_attention, before_mlp, after_mlp = self.norms[index]
        q_norm, k_norm = self.head_norms[index]
        normed = before_attention(x)
        q, k, v = (linear(name, normed).unflatten(1, (-1, self.vision.head_dim)) for name in "qkv")
        q = rotate(q_norm(q))  # [patches, heads, dim]
        k = rotate(k_norm(k))
        v = self._unweighted_norm(v)
        context = attention(q[None], k[None], v[None], scale=1.0)[0].flatten(1)
        x = x + after_attention(linear("o", context))

        normed = before_mlp(x)
        gated = F.gelu(linear("gate", normed), approximate="tanh") * linear("up", normed)
        return x + after_mlp(linear("down", gated))

    def _axial_rotary(self, coordinates: Tensor) -> Function:
        """2-D RoPE in which each axis turns one half of a head, and pairs lie within a half."""
        rotate = self.rotary(coordinates, self.vision.rope_theta)

        def swap_middle_quarters(x: Tensor) -> Tensor:
            return x.unflatten(2, (2, 2, -1)).transpose(2, 3).flatten(2)

        # `rotate` pairs the two halves. Queries and keys are only multiplied with each other, so
        # the quarters need not be swapped back.
        return lambda x: rotate(swap_middle_quarters(x))

    def _unweighted_norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.vision.norm_eps)

    def _read_clamp(self, name: str) -> Function:
        read = self.weights.reader.number
        return partial(torch.clamp, min=read(f"{name}_min"), max=read(f"{name}_max"))
