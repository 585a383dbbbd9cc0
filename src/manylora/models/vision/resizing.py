"""Sizes for towers that take a picture whole, at about its own aspect ratio.

The arithmetic rounds exactly as `smart_resize` in transformers' processors does.

A token covers a square whose side is `vision.unit` pixels. A *run* is what one call of the tower
takes: a picture, or `vision.frames` frames of a video.
"""

import math

from manylora.spec.model.vision import Resizing, RunShape, Size, Tiling, Vision
from manylora.spec.pages import ceil_div


def fit_area(
    vision: Vision, limits: Resizing, size: Size, frames: int, counted_frames: int = 1
) -> Size:
    """Round a size to whole tokens, scaled so that `counted_frames` of it are within the limits.

    `frames` is the video's length, and matters only with `limits.shared`. `counted_frames` is 1 in
    a family whose limits are for one frame.
    """
    unit = vision.unit
    most = limits.most
    if limits.shared:  # All runs of a video share so many pixels.
        per_run = limits.shared * vision.frames // frames
        # The floor of 5% above the minimum is that of transformers' processor.
        most = max(min(most, per_run), int(limits.least * 1.05))

    width, height = size
    area = counted_frames * height * width
    across = round(width / unit)
    down = round(height / unit)
    rounded_area = counted_frames * across * down * unit**2
    if rounded_area > most:
        shrink = math.sqrt(area / most)
        across = max(math.floor(width / shrink / unit), 1)
        down = max(math.floor(height / shrink / unit), 1)
    elif rounded_area < limits.least:
        grow = math.sqrt(limits.least / area)
        across = math.ceil(width * grow / unit)
        down = math.ceil(height * grow / unit)
    return (across * unit, down * unit)


def fit_frames(vision: Vision, limits: Resizing, size: Size, frames: int) -> Size:
    """`fit_area` for limits on all frames together. A side shorter than a token is enlarged."""
    width, height = size
    if min(size) < vision.unit:
        scale = vision.unit / min(size)
        width = int(width * scale)
        height = int(height * scale)
    padded_frames = ceil_div(frames, vision.frames) * vision.frames
    return fit_area(vision, limits, (width, height), frames, counted_frames=padded_frames)


def single_tile(vision: Vision, resized: Size, picture_mark: str) -> Tiling:
    """A picture that goes through the tower in one piece, at the size `resized`.

    `picture_mark` is the text of the image token, which the prompt repeats for each of its tokens.
    """
    width, height = resized
    shape = (1, height, width)
    return Tiling(
        text=picture_mark * vision.tokens(shape),
        shape=shape,
        times=[0],
        sizes=[resized],
        resample=vision.pictures.resample,
    )


def square_run(vision: Vision, pixels: int, max_tokens: int) -> RunShape:
    """Square frames of at least so many pixels, with fewer rows if that is over `max_tokens`.

    It stands for the tower's largest input, on which the engine measures its memory at start-up.
    """
    tokens_across = math.ceil(math.sqrt(pixels) / vision.unit)
    tokens_down = min(tokens_across, ceil_div(max_tokens, tokens_across))
    return (vision.frames, tokens_down * vision.unit, tokens_across * vision.unit)
