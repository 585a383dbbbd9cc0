"""GLM-4V's tower: rotary positions, and learned ones that are stretched over the image."""

import torch.nn.functional as F
from torch import Tensor

from manylora.layers.builder import Builder
from manylora.models.vision.tower import Project, Tower, convolution, gated, layer_norm, rms_norm
from manylora.spec.vision import VISUAL, Vision


class Glm4V(Tower):
    def __init__(self, build: Builder, vision: Vision) -> None:
        super().__init__(build, vision)
        hidden, eps, side = vision.hidden, vision.norm_eps, vision.side // vision.patch
        kernel = hidden, 3, vision.frames, vision.patch, vision.patch
        self.embed = convolution(build, f"{VISUAL}patch_embed.proj", kernel)
        self.first_norm = rms_norm(build, f"{VISUAL}post_conv_layernorm", hidden, eps)
        table = build.tensor(f"{VISUAL}embeddings.position_embedding.weight", (side**2, hidden))
        self.table = table.T.reshape(1, hidden, side, side).float()
        self.norms = [
            [rms_norm(build, f"{VISUAL}blocks.{i}.norm{n}", hidden, eps) for n in (1, 2)]
            for i in range(vision.layers)
        ]
        self.last_norm = rms_norm(build, f"{VISUAL}post_layernorm", hidden, eps)
        block = vision.out, hidden, vision.merge, vision.merge
        self.downsample = convolution(build, f"{VISUAL}downsample", block)
        self.out_norm = layer_norm(build, f"{VISUAL}merger.post_projection_norm", vision.out, 1e-5)

    def forward(self, patches: Tensor, rows: int, columns: int, project: Project) -> Tensor:
        [learned] = F.interpolate(self.table, (rows, columns), mode="bicubic").to(patches.dtype)
        x = self.first_norm(self.embed(patches)) + self.in_order(learned.permute(1, 2, 0))
        turn = self.rotary(self.places(rows, columns))
        for i, (norm1, norm2) in enumerate(self.norms):
            x = x + project(f"{i}.o", self.attend(project(f"{i}.qkv", norm1(x)), turn))
            x = x + project(f"{i}.down", gated(project(f"{i}.up", norm2(x))))
        x = self.downsample(
            self.last_norm(x).unflatten(0, (-1, self.vision.merge**2)).mT.flatten(1)
        )
        x = F.gelu(self.out_norm(project("projector", x)))
        return project("projector.down", gated(project("projector.up", x)))
