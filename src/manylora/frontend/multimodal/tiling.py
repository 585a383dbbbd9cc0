"""How each family resizes and splits a picture or a video, and spells it in a prompt.

The arithmetic rounds exactly as the model's own processor does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from manylora.spec.vision import Resizing, Vision

Size = tuple[int, int]  # width and height
_LONGEST_SIDE = 4096  # for Idefics3
_AROUND = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tiling:
    """Equal runs of tokens, each of which the tower makes in one call."""

    text: str  # with a placeholder for each token
    shape: tuple[int, int, int]  # of a run's `Image`
    times: Sequence[int]  # each run's place on the time axis, or 0
    sizes: Sequence[Size]  # that a frame is resized to, in turn
    resample: int
    tiled: bool = False

    def planes(self, image: Image.Image) -> list[bytes]:
        """One frame's pixels, or those of a picture's tiles and then of its overview."""
        _, height, width = self.shape
        for size in self.sizes:
            image = image.resize(size, self.resample)
        tiles = [
            image.crop((x, y, x + width, y + height))
            for y in range(0, image.height * self.tiled, height)
            for x in range(0, image.width, width)
        ]
        return [each.tobytes() for each in (*tiles, image.resize((width, height), self.resample))]


def tile_picture(vision: Vision, size: Size, mark: str) -> Tiling:
    if vision.family == "idefics3":
        return _split(vision, size, mark)
    width, height = size = _fit(vision, vision.pictures, size, 1)
    shape = 1, height, width
    return Tiling(mark * vision.tokens(shape), shape, [0], [size], vision.pictures.resample)


def tile_video(
    vision: Vision, size: Size, frames: int, fps: float, mark: str, picture_mark: str
) -> Tiling:
    assert vision.videos
    width, height = size = _fit(vision, vision.videos, size, frames)
    shape, firsts = (vision.frames, height, width), range(0, frames, vision.frames)
    if vision.family == "glm4v":  # pictures, each followed by its second
        run = f"<|begin_of_image|>{picture_mark * vision.tokens(shape)}<|end_of_image|>"
        text = "".join(f"{run}{int(first / fps)}" for first in firsts)
    else:
        text = mark * vision.tokens(shape) * len(firsts)
    step = np.float32(vision.per_second) * np.float32(vision.frames / fps)
    times = [int(np.float32(i) * step) for i in range(len(firsts))]
    return Tiling(text, shape, times, [size], vision.videos.resample)


def _fit(vision: Vision, limits: Resizing, size: Size, frames: int) -> Size:
    """Whole tokens, with an area within the limits and about the same shape."""
    unit, (width, height), depth = vision.unit, size, 1
    if vision.family == "glm4v":
        depth = math.ceil(frames / vision.frames) * vision.frames
        if min(size) < unit:
            width, height = (int(side * (unit / min(size))) for side in size)
    most = limits.most
    if limits.shared:
        most = max(min(most, limits.shared * vision.frames // frames), int(limits.least * 1.05))
    sides, area = (width, height), depth * height * width
    across, down = (round(side / unit) for side in sides)
    if (rounded := depth * across * down * unit**2) > most:
        shrink = math.sqrt(area / most)
        across, down = (max(math.floor(side / shrink / unit), 1) for side in sides)
    elif rounded < limits.least:
        across, down = (math.ceil(side * math.sqrt(limits.least / area) / unit) for side in sides)
    return across * unit, down * unit


def _split(vision: Vision, size: Size, mark: str) -> Tiling:
    """The longer side gets a fixed length, and then both become whole tiles."""
    side, longest = vision.side, vision.pictures.most
    sizes = [size := _with_longer(size, longest, 2)]
    if longest > _LONGEST_SIDE:
        sizes = [size := _with_longer(size, _LONGEST_SIDE, 1)]
    columns = rows = 0
    if vision.tiled:
        sizes.append(size := _with_longer(size, math.ceil(max(size) / side) * side, side))
        columns, rows = (0, 0) if max(size) == side else (size[0] // side, size[1] // side)
    run = mark * vision.tokens(shape := (1, side, side))
    lines = (
        "".join(f"{_AROUND}<row_{y + 1}_col_{x + 1}>{run}" for x in range(columns)) + "\n"
        for y in range(rows)
    )
    text = "".join(lines) + "\n" * bool(rows) + f"{_AROUND}<global-img>{run}{_AROUND}"
    times = [0] * (rows * columns + 1)
    return Tiling(text, shape, times, sizes, vision.pictures.resample, bool(rows))


def _with_longer(size: Size, longer: int, step: int) -> Size:
    """The shorter side follows, up to a multiple of `step`."""
    aspect = size[0] / size[1]
    shorter = int(longer / aspect if aspect >= 1 else longer * aspect)
    shorter = max(math.ceil(shorter / step) * step, 1)
    return (longer, shorter) if aspect >= 1 else (shorter, longer)
