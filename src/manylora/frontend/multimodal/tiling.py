"""How each model family resizes and splits a picture or a video, and writes it in a prompt.

A *run* is a stretch of placeholder tokens whose features the vision tower makes in one call. It
stands for a whole picture, one tile of a picture, or a few consecutive frames of a video.

The arithmetic rounds exactly as the model's processor in transformers does, so its order matters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from manylora.spec.vision import Resizing, Vision

Size = tuple[int, int]  # width and height, in pixels
_IDEFICS_LONGEST_SIDE = 4096
_IDEFICS_SEPARATOR = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tiling:
    """How one picture or video becomes runs. All its runs have the same shape."""

    text: str  # what stands for it in the prompt, with a placeholder for each token
    shape: tuple[int, int, int]  # of one run's pixels: frames, height and width
    times: Sequence[int]  # each run's position on the rotary time axis; 0 for a picture
    sizes: Sequence[Size]  # that a frame is resized to, one after the other
    resample: int  # Pillow's number for the filter
    tiled: bool = False  # whether the picture is cut into tiles, which a small overview follows

    def planes(self, image: Image.Image) -> list[bytes]:
        """The RGB pixels of one frame, or of a picture's tiles (row by row) and its overview."""
        _, height, width = self.shape
        for size in self.sizes:
            image = image.resize(size, self.resample)
        planes = []
        if self.tiled:
            for top in range(0, image.height, height):
                for left in range(0, image.width, width):
                    planes.append(image.crop((left, top, left + width, top + height)).tobytes())
        planes.append(image.resize((width, height), self.resample).tobytes())
        return planes


def tile_picture(vision: Vision, size: Size, placeholder: str) -> Tiling:
    """The tiling of a picture of this size. `placeholder` is the text of the image token."""
    if vision.family == "idefics3":
        return _tile_as_idefics(vision, size, placeholder)
    width, height = _smart_resize(vision, vision.pictures, size, frame_count=1)
    shape = (1, height, width)
    return Tiling(
        text=placeholder * vision.tokens(shape),
        shape=shape,
        times=[0],
        sizes=[(width, height)],
        resample=vision.pictures.resample,
    )


def tile_video(
    vision: Vision,
    size: Size,
    frame_count: int,
    fps: float,
    video_placeholder: str,
    picture_placeholder: str,
) -> Tiling:
    """The tiling of a video whose frames have this size. A run holds `vision.frames` frames."""
    assert vision.videos
    width, height = _smart_resize(vision, vision.videos, size, frame_count)
    shape = (vision.frames, height, width)
    run_tokens = vision.tokens(shape)
    first_frames = range(0, frame_count, vision.frames)  # of each run
    if vision.family == "glm4v":
        # GLM writes each run as a picture, followed by the second at which it starts.
        run = f"<|begin_of_image|>{picture_placeholder * run_tokens}<|end_of_image|>"
        text = "".join(f"{run}{int(first / fps)}" for first in first_frames)
    else:
        text = video_placeholder * run_tokens * len(first_frames)
    time_step = np.float32(vision.per_second) * np.float32(vision.frames / fps)
    times = [int(np.float32(index) * time_step) for index in range(len(first_frames))]
    return Tiling(text, shape, times, [(width, height)], vision.videos.resample)


def _smart_resize(vision: Vision, limits: Resizing, size: Size, frame_count: int) -> Size:
    """The size that Qwen and GLM give a frame.

    Its sides are whole tokens, its area is within the limits, and its shape is about the same.
    """
    unit = vision.unit  # pixels along a token's side
    width, height = size
    counted_frames = 1  # Qwen limits the area of one frame, and GLM that of all frames
    if vision.family == "glm4v":
        counted_frames = math.ceil(frame_count / vision.frames) * vision.frames
        if min(size) < unit:
            enlargement = unit / min(size)
            width = int(width * enlargement)
            height = int(height * enlargement)

    max_area = limits.most
    if limits.shared:  # the frames of a long video share a budget of pixels
        share = limits.shared * vision.frames // frame_count
        max_area = max(min(max_area, share), int(limits.least * 1.05))

    area = counted_frames * height * width
    columns = round(width / unit)  # of tokens
    rows = round(height / unit)
    rounded_area = counted_frames * columns * rows * unit**2
    if rounded_area > max_area:
        shrink = math.sqrt(area / max_area)
        columns = max(math.floor(width / shrink / unit), 1)
        rows = max(math.floor(height / shrink / unit), 1)
    elif rounded_area < limits.least:
        grow = math.sqrt(limits.least / area)
        columns = math.ceil(width * grow / unit)
        rows = math.ceil(height * grow / unit)
    return columns * unit, rows * unit


def _tile_as_idefics(vision: Vision, size: Size, placeholder: str) -> Tiling:
    """Idefics3 gives the longer side a fixed length, and then rounds both sides up to whole tiles.

    A picture that fits one tile, or any picture of a model without tiles, has only the overview.
    """
    tile_side = vision.side
    longest_side = vision.pictures.most
    size = _scale_longer_side(size, longest_side, multiple=2)
    if longest_side > _IDEFICS_LONGEST_SIDE:
        size = _scale_longer_side(size, _IDEFICS_LONGEST_SIDE, multiple=1)
    sizes = [size]

    columns = 0
    rows = 0
    if vision.tiled:
        whole_tiles = math.ceil(max(size) / tile_side) * tile_side
        width, height = _scale_longer_side(size, whole_tiles, multiple=tile_side)
        sizes.append((width, height))
        if max(width, height) != tile_side:
            columns = width // tile_side
            rows = height // tile_side

    shape = (1, tile_side, tile_side)
    run = placeholder * vision.tokens(shape)
    text = ""
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            text += f"{_IDEFICS_SEPARATOR}<row_{row}_col_{column}>{run}"
        text += "\n"
    if rows:
        text += "\n"
    text += f"{_IDEFICS_SEPARATOR}<global-img>{run}{_IDEFICS_SEPARATOR}"
    run_count = rows * columns + 1
    return Tiling(text, shape, [0] * run_count, sizes, vision.pictures.resample, tiled=rows > 0)


def _scale_longer_side(size: Size, longer: int, multiple: int) -> Size:
    """Set the longer side. The shorter one keeps the shape, rounded up to a `multiple`."""
    width, height = size
    aspect = width / height
    is_wide = aspect >= 1
    shorter = int(longer / aspect if is_wide else longer * aspect)
    shorter = max(math.ceil(shorter / multiple) * multiple, 1)
    return (longer, shorter) if is_wide else (shorter, longer)
