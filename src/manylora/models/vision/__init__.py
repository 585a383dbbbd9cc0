"""Vision towers, each with its projector. They run eagerly, on one image at a time."""

from manylora.layers.builder import Builder
from manylora.models.vision.glm4v import Glm4V
from manylora.models.vision.idefics3 import Idefics3
from manylora.models.vision.qwen2_5_vl import Qwen25VL
from manylora.models.vision.tower import Tower

__all__ = ["Tower", "make_tower"]


def make_tower(build: Builder) -> Tower:
    vision = build.model.vision
    assert vision
    towers = {"qwen2_5_vl": Qwen25VL, "glm4v": Glm4V, "idefics3": Idefics3}
    return towers[vision.family](build, vision)
