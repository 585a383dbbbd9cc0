"""Idefics3 and SmolVLM: Llama, and a SigLIP tower that sees a picture as square tiles.

A *run* is what one call of the tower takes: a tile, or the *overview*, which is the whole picture
shrunk to a tile's size. `sites` describes the tower's linear layers by *role*, the short name under
which `project` runs one with a request's adapters. A *mark* is the text of the token that holds an
image token's place in the prompt.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.config import ModelConfig
from manylora.models.families import llama
from manylora.models.family import Family
from manylora.models.vision.config import VisionConfig, require
from manylora.models.vision.siglip import SiglipTower, siglip_sites
from manylora.models.vision.tower import Project
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import TensorNames
from manylora.spec.model.shards import Roles, SiteMaker
from manylora.spec.model.vision import RunShape, Size, Tiling, Vision

TOWER = "model.vision_model"
LONGEST_SIDE = 4096  # the processor never resizes beyond this
SEPARATOR = "<fake_token_around_image>"
TEXT_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
TOWER_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "image_size": 224,
    "patch_size": 32,
    "scale_factor": 2,
    "image_token_id": 128257,
}
PICTURE_DEFAULTS = {
    "image_mean": (0.5, 0.5, 0.5),
    "image_std": (0.5, 0.5, 0.5),
    "resample": 1,
    "size": {"longest_edge": 4 * 364},  # the length to which a picture's longer side is resized
}


@dataclass(frozen=True, kw_only=True)
class IdeficsVision(Vision):
    side: int  # pixels along a tile's side
    splits: bool  # whether a large picture is cut into tiles, or only shrunk to one

    def sites(self, make: SiteMaker) -> Roles:
        roles = siglip_sites(self, make, TOWER)
        connector = "model.connector.modality_projection.proj"
        roles["projector"] = make.replicated(connector, self.hidden * self.merge**2, self.out)
        return roles

    def largest_run(self, max_tokens: int) -> RunShape:
        """Every run has the size of one tile, so `max_tokens` makes no difference."""
        return (1, self.side, self.side)

    def tile_picture(self, size: Size, picture_mark: str) -> Tiling:
        """The longer side gets a fixed length, and then both sides become whole tiles."""
        size = _with_longer_side(size, self.pictures.most, multiple=2)
        if self.pictures.most > LONGEST_SIDE:
            size = _with_longer_side(size, LONGEST_SIDE, multiple=1)
        sizes = [size]
        rows = 0
        columns = 0
        if self.splits:
            whole_tiles = math.ceil(max(size) / self.side) * self.side
            width, height = _with_longer_side(size, whole_tiles, multiple=self.side)
            sizes.append((width, height))
            if whole_tiles > self.side:  # a single tile would only repeat the overview
                rows = height // self.side
                columns = width // self.side
        shape = (1, self.side, self.side)
        return Tiling(
            text=_spell_tiles(picture_mark * self.tokens(shape), rows, columns),
            shape=shape,
            times=[0] * (rows * columns + 1),
            sizes=sizes,
            resample=self.pictures.resample,
            tiled=rows > 0,
        )


def _with_longer_side(size: Size, longer: int, multiple: int) -> Size:
    """Scale a size so that its longer side has this length. The other is rounded up."""
    width, height = size
    aspect = width / height
    shorter = int(longer / aspect) if aspect >= 1 else int(longer * aspect)
    shorter = max(math.ceil(shorter / multiple) * multiple, 1)
    return (longer, shorter) if aspect >= 1 else (shorter, longer)


def _spell_tiles(tile: str, rows: int, columns: int) -> str:
    """The prompt's text for a grid of tiles, row by row, and for the overview after them."""
    text = ""
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            text += f"{SEPARATOR}<row_{row}_col_{column}>{tile}"
        text += "\n"
    if rows > 0:
        text += "\n"
    return f"{text}{SEPARATOR}<global-img>{tile}{SEPARATOR}"


def read_vision(config: ModelConfig) -> IdeficsVision:
    tower = VisionConfig(config.whole, TOWER_DEFAULTS, PICTURE_DEFAULTS, video_defaults=None)
    side = tower.size("image_size")
    tile_limit = tower.pictures.get("max_image_size", {})
    require("max_image_size", tile_limit.get("longest_edge", side), side)
    return IdeficsVision(
        **tower.common_fields(rotary=False),
        intermediate=tower.size("intermediate_size"),
        norm_eps=float(tower.get("layer_norm_eps", 1e-6)),
        side=side,
        splits=bool(tower.pictures.get("do_image_splitting", True)),
    )


def read_config(config: ModelConfig) -> ModelSpec:
    config.one_of("model_type", "llama")  # that of the text model
    return config.model(
        llama.read_layers(config),
        vision=read_vision(config),
        names=TensorNames(tower=("vision_model", "connector")),
    )


class IdeficsTower(SiglipTower):
    def __init__(self, build: LayerBuilder) -> None:
        assert isinstance(build.model.vision, IdeficsVision)
        super().__init__(build, TOWER, build.model.vision.side)

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        return project("projector", self.merge_patches(self.encode(patches, project)))

    def position_grid(self, table: Tensor) -> Tensor:
        """Pick each patch's position embedding from the stored [rows, columns, hidden] table."""
        side = len(table)
        # transformers bins coordinates in float32, which at some sizes moves a few by one.
        edges = torch.arange(1 / side, 1, 1 / side)
        bins = torch.bucketize(torch.arange(side) * (1 / torch.tensor(side)), edges, right=True)
        return table[bins][:, bins]


FAMILIES = [
    Family(
        model_type="idefics3",
        architecture="Idefics3ForConditionalGeneration",
        defaults=TEXT_DEFAULTS,
        read_config=read_config,
        layer=llama.LlamaLayer,
        tower=IdeficsTower,
    )
]
