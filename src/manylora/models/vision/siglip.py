"""SigLIP, the encoder of Idefics3 and Gemma 3: a plain vision transformer for squares of one size.

`siglip_sites` describes its linear layers by *role*, the short name under which `project` runs one
with a request's adapters. A family adds its own projector.
"""

import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import LayerBuilder
from manylora.models.vision.sites import head_dimensions
from manylora.models.vision.tower import Project, Tower
from manylora.spec.model.shards import Roles, SiteMaker
from manylora.spec.model.vision import Vision


def siglip_sites(vision: Vision, make: SiteMaker, path: str) -> Roles:
    """`path` is the encoder's module in the checkpoint."""
    heads = head_dimensions(vision, make)
    width = make.mlp_width(vision.intermediate)
    hidden = vision.hidden
    roles = {}
    for i in range(vision.layers):
        attention = f"{path}.encoder.layers.{i}.self_attn"
        mlp = f"{path}.encoder.layers.{i}.mlp"
        qkv = {f"{attention}.{letter}_proj": heads for letter in "qkv"}
        roles[f"{i}.qkv"] = make.column_parallel(hidden, qkv, bias=True)
        roles[f"{i}.o"] = make.row_parallel(f"{attention}.out_proj", heads, hidden, bias=True)
        roles[f"{i}.up"] = make.column_parallel(hidden, {f"{mlp}.fc1": width}, bias=True)
        roles[f"{i}.down"] = make.row_parallel(f"{mlp}.fc2", width, hidden, bias=True)
    return roles


class SiglipTower(Tower):
    """A family's `forward` calls `encode`, and then its projector."""

    def __init__(self, build: LayerBuilder, path: str, side: int) -> None:
        """`path` is the encoder's module, and `side` the pixels along a square's side."""
        super().__init__(build)
        vision = self.vision
        kernel = (vision.hidden, 3, vision.patch, vision.patch)
        self.embed = self.convolution(f"{path}.embeddings.patch_embedding", kernel)
        across = side // vision.patch
        name = f"{path}.embeddings.position_embedding.weight"
        table = self.weights.tensor(name, (across**2, vision.hidden)).view(across, across, -1)
        self.positions = self.weights.keep(self.in_token_order(self.position_grid(table)))
        blocks = [f"{path}.encoder.layers.{index}" for index in range(vision.layers)]
        self.attention_norms = [self.layer_norm(f"{block}.layer_norm1") for block in blocks]
        self.mlp_norms = [self.layer_norm(f"{block}.layer_norm2") for block in blocks]
        self.final_norm = self.layer_norm(f"{path}.post_layernorm")

    def position_grid(self, table: Tensor) -> Tensor:
        """From the stored positions to each patch's. Both are [rows, columns, hidden].

        Idefics3 overrides this, since at some sizes transformers gives a patch its neighbour's.
        """
        return table

    def encode(self, patches: Tensor, project: Project) -> Tensor:
        """[patches, pixels of a patch] to [patches, hidden]."""
        x = self.embed(patches) + self.positions
        for i in range(self.vision.layers):
            qkv = project(f"{i}.qkv", self.attention_norms[i](x))
            x = x + project(f"{i}.o", self.attend(qkv))
            up = project(f"{i}.up", self.mlp_norms[i](x))
            x = x + project(f"{i}.down", F.gelu(up, approximate="tanh"))
        return self.final_norm(x)
