"""Qwen2.5-VL's tower: most layers attend within windows, and an MLP merges patches into tokens."""

import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import Builder
from manylora.models.vision.tower import Project, Tower, convolution, gated, rms_norm
from manylora.spec.vision import VISUAL, Vision


class Qwen25VL(Tower):
    def __init__(self, build: Builder, vision: Vision) -> None:
        super().__init__(build, vision)
        hidden, eps = vision.hidden, vision.norm_eps
        kernel = hidden, 3, vision.frames, vision.patch, vision.patch
        self.embed = convolution(build, f"{VISUAL}patch_embed.proj", kernel, bias=False)
        self.norms = [
            [rms_norm(build, f"{VISUAL}blocks.{i}.norm{n}", hidden, eps) for n in (1, 2)]
            for i in range(vision.layers)
        ]
        self.last_norm = rms_norm(build, f"{VISUAL}merger.ln_q", hidden, eps)

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        x, places = self.embed(patches), self.places(rows, columns)
        turn, windows = self.rotary(places), self._windows(places, columns)
        for i, (norm1, norm2) in enumerate(self.norms):
            qkv, seen = project(f"{i}.qkv", norm1(x)), [] if i in self.vision.full else windows
            x = x + project(f"{i}.o", self.attend(qkv, turn, seen))
            x = x + project(f"{i}.down", gated(project(f"{i}.up", norm2(x))))
        x = self.last_norm(x).view(len(x) // self.vision.merge**2, -1)
        return project("projector.down", F.gelu(project("projector.up", x)))

    def _windows(self, places: Tensor, columns: int) -> list[Tensor]:
        """By size, of which there are four at most: those at two edges may be smaller."""
        row, column = (places // (self.vision.window // self.vision.unit * self.vision.merge)).T
        window = row * columns + column
        order = window.argsort(stable=True)
        sizes = window.bincount()[window[order]]
        return [order[sizes == size].view(-1, size) for size in sizes.unique().tolist()]
