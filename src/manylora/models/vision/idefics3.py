"""Idefics3's and SmolVLM's tower: SigLIP on one square tile, and a product that merges patches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import Builder
from manylora.models.vision.tower import Project, Tower, convolution, layer_norm
from manylora.spec.vision import SIGLIP, Vision


class Idefics3(Tower):
    def __init__(self, build: Builder, vision: Vision) -> None:
        super().__init__(build, vision)
        hidden, eps, side = vision.hidden, vision.norm_eps, vision.side // vision.patch
        kernel = hidden, 3, vision.patch, vision.patch
        self.embed = convolution(build, f"{SIGLIP}embeddings.patch_embedding", kernel)
        table = build.tensor(f"{SIGLIP}embeddings.position_embedding.weight", (side**2, hidden))
        # transformers bins coordinates in float32, which at some sizes moves a few by one.
        edges = torch.arange(1 / side, 1, 1 / side)
        bins = torch.bucketize(torch.arange(side) * (1 / torch.tensor(side)), edges, right=True)
        self.learned = self.in_order(table.view(side, side, hidden)[bins][:, bins])
        layers = [f"{SIGLIP}encoder.layers.{i}" for i in range(vision.layers)]
        self.norms = [
            [layer_norm(build, f"{path}.layer_norm{n}", hidden, eps) for n in (1, 2)]
            for path in layers
        ]
        self.last_norm = layer_norm(build, f"{SIGLIP}post_layernorm", hidden, eps)

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        x = self.embed(patches) + self.learned
        for i, (norm1, norm2) in enumerate(self.norms):
            x = x + project(f"{i}.o", self.attend(project(f"{i}.qkv", norm1(x))))
            x = x + project(f"{i}.down", F.gelu(project(f"{i}.up", norm2(x)), approximate="tanh"))
        return project("projector", self.last_norm(x).view(len(x) // self.vision.merge**2, -1))
