"""A prompt's pictures and videos (its *visuals*), from their sources to what the engine takes.

A prompt's text has one *placeholder* token for each visual. That is expanded to *runs*: stretches
of placeholders whose features the vision tower makes in one call (see `spec.model.vision`). A
prompt goes through `Media.check`, `expand`, the tokenizer, `locate`, perhaps `cut`, then `hold` to
reserve memory for the pixels, and `decode`.

The files' headers alone say which tokens they become. So a prompt that is too long is cut or
refused before any pixel is decoded. A visual's `Tiling` is the model's plan for it: how to resize
it, the shape of a run, and the text that replaces the placeholder. A visual with `fps` is a video.
"""

import asyncio
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from manylora.frontend.multimodal.fetching import ImageFetcher
from manylora.frontend.multimodal.pictures import Picture
from manylora.frontend.text.chat_messages import Visual
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.messages import Image
from manylora.spec.model.vision import Tiling, Vision
from manylora.spec.options import Quotas

T = TypeVar("T")
MAX_HELD = 2**32  # bytes of pixels in open requests, beyond which new ones with images wait
_THREADS = 4
_RGB_BYTES = 3


@dataclass(frozen=True)
class PlacedVisual:
    """A picture or a video whose headers have been read, and its place among a prompt's tokens."""

    frames: list[Picture]  # a picture has one
    tiling: Tiling
    tokens: int  # in each run
    starts: Sequence[int] = ()  # each run's position in the prompt, once `locate` has found it

    @property
    def end(self) -> int:
        """The position after its last token."""
        return self.starts[-1] + self.tokens

    @property
    def bytes(self) -> int:
        """The size of its pixels, once they are decoded and resized."""
        return _RGB_BYTES * len(self.starts) * math.prod(self.tiling.shape)


class Media:
    """Prepares the visuals of all requests, with threads for the files and a budget for pixels."""

    def __init__(self, vision: Vision | None, quotas: Quotas, hosts: Sequence[str]) -> None:
        """`vision` is None for a text model. Only `hosts` are asked for an image's URL."""
        self._vision = vision
        self._quotas = quotas
        self._hosts = hosts
        self._threads = ThreadPoolExecutor(_THREADS, "manylora-images")
        self._held_bytes = 0
        self._released = asyncio.Event()

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def check(self, visuals: Sequence[Visual]) -> None:
        """Refuse what can be refused without reading a file."""
        for visual in visuals:
            if not self._vision or (visual.fps and not self._vision.videos):
                kind = "videos" if visual.fps else "images"
                raise RequestError(f"{visual.where}: this model takes no {kind}.", "messages")
            if not self._vision.has_processor:
                raise RequestError(
                    f"{visual.where}: this model's folder has no preprocessor_config.json, which "
                    "says how to resize images. Copy it from the model that this one came from.",
                    "messages",
                )
        self._check_quota(len(visuals), "images and videos", "max_images")
        video_frames = sum(len(visual.frames) for visual in visuals if visual.fps)
        self._check_quota(video_frames, "frames", "max_frames")

    async def expand(
        self, text: str, visuals: Sequence[Visual], tokenizer: Tokenizer
    ) -> tuple[str, list[PlacedVisual]]:
        """Read each visual's headers, and replace its placeholder by the text of its runs."""
        vision = self._vision
        if not visuals or not vision:
            return text, []
        picture_text, video_text = map(tokenizer.placeholder_text, self._placeholder_ids)
        pieces = _split_at_placeholders(text, visuals, vision, picture_text, video_text)
        async with aclosing(ImageFetcher(self._hosts, self._quotas)) as fetcher:
            frames_by_visual = await self._read_headers(visuals, fetcher)

        placed = []
        for visual, frames in zip(visuals, frames_by_visual, strict=True):
            size = (frames[0].width, frames[0].height)
            if visual.fps:
                tiling = vision.tile_video(size, len(frames), visual.fps, video_text, picture_text)
            else:
                tiling = vision.tile_picture(size, picture_text)
            placed.append(PlacedVisual(frames, tiling, vision.tokens(tiling.shape)))
        for index, each in enumerate(placed):
            _replace_placeholder(pieces, 2 * index + 1, each.tiling)
        return "".join(pieces), placed

    def locate(self, visuals: list[PlacedVisual], ids: list[int]) -> list[PlacedVisual]:
        """Find where each run starts in `ids`, the tokens of the text that `expand` gave."""
        if not visuals:
            return visuals
        positions = np.flatnonzero(np.isin(ids, self._placeholder_ids))
        counts = [visual.tokens * len(visual.tiling.times) for visual in visuals]
        if len(positions) != sum(counts):
            raise RequestError("the tokenizer does not keep images' placeholders.", "messages")
        positions_by_visual = np.split(positions, np.cumsum(counts)[:-1])
        return [
            replace(visual, starts=its_positions[:: visual.tokens].tolist())
            for visual, its_positions in zip(visuals, positions_by_visual, strict=True)
        ]

    async def hold(self, size: int, waits: bool) -> Callable[[], None]:
        """Count `size` bytes against `MAX_HELD`, until the returned function is called.

        With `waits`, first wait until the count is within the limit. A caller that already holds
        some bytes must not wait, because it could be waiting for itself.
        """
        while waits and self._held_bytes > MAX_HELD:
            self._released.clear()
            await self._released.wait()
        self._held_bytes += size

        def release() -> None:
            self._held_bytes -= size
            self._released.set()

        return release

    async def decode(self, visuals: Sequence[PlacedVisual]) -> tuple[Image, ...]:
        """Decode and resize the pixels, into one `Image` for each run.

        A thread gets one frame at a time, so that a long video takes turns with other requests.
        """
        images: list[Image] = []
        for visual in visuals:
            assert self._vision
            planes: list[bytes] = []
            for frame in visual.frames:
                planes += await self._in_thread(_decode_frame, frame, visual.tiling)
            images += await self._in_thread(_join_runs, visual, planes, self._vision.bidirectional)
        return tuple(images)

    def positions(self, visuals: Sequence[PlacedVisual], length: int) -> bytes:
        """The M-RoPE positions of a prompt of `length` tokens, as `Request.positions` holds them.

        A visual's token has its time, row and column, counted from the visual's origin. Text has
        one number on all three axes, and counts on from the highest position before it.
        """
        assert self._vision
        unit = self._vision.unit
        positions = np.empty((3, length), np.int32)  # [time/row/column, tokens]
        filled = 0  # tokens that have their positions
        next_text = 0  # the position of a text token that would come next
        for visual in visuals:
            _, height, width = visual.tiling.shape
            grid = np.indices((1, height // unit, width // unit)).reshape(3, -1)  # [3, run tokens]
            runs = zip(visual.starts, visual.tiling.times, strict=True)
            for index, (start, time) in enumerate(runs):
                # Runs of one video with no text between them share their origin.
                if index == 0 or start > filled:
                    text_length = start - filled
                    positions[:, filled:start] = next_text + np.arange(text_length)
                    origin = next_text + text_length
                filled = start + visual.tokens
                positions[:, start:filled] = origin + grid + [[time], [0], [0]]
                next_text = int(positions[:, filled - 1].max()) + 1
        positions[:, filled:] = next_text + np.arange(length - filled)
        return positions.tobytes()

    @property
    def _placeholder_ids(self) -> tuple[int, int]:
        """The token for a picture and the token for a video, which may be the same."""
        assert self._vision
        picture = self._vision.image_token
        video = self._vision.video_token
        return picture, picture if video is None else video

    async def _read_headers(
        self, visuals: Sequence[Visual], fetcher: ImageFetcher
    ) -> list[list[Picture]]:
        """Each visual's frames, downloaded if they are URLs, but not decoded."""
        frames_by_visual = []
        pixels = 0
        for visual in visuals:
            frames = []
            for index, source in enumerate(visual.frames):
                where = f"frame {index} of {visual.where}" if visual.fps else visual.where
                if isinstance(source, str) and source[:5].lower() != "data:":
                    source = await fetcher.fetch(source, where)
                frame = await self._in_thread(Picture, source, where, self._quotas)
                frames.append(frame)
                pixels += frame.width * frame.height
                self._check_quota(pixels, "pixels", "max_prompt_pixels")
            frames_by_visual.append(frames)
        return frames_by_visual

    def _check_quota(self, count: int, what: str, quota: str) -> None:
        """`quota` names a field of `Quotas`."""
        limit = getattr(self._quotas, quota)
        if count > limit:
            flag = quota.replace("_", "-")
            raise RequestError(f"the prompt has more than {limit} {what} (--{flag}).", "messages")

    async def _in_thread(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


def cut(
    ids: list[int], visuals: list[PlacedVisual], first: int, end: int
) -> tuple[list[int], list[PlacedVisual]]:
    """Keep the tokens from `first` to `end`. A visual that would be split is dropped whole."""
    for visual in visuals:
        if visual.starts[0] < first < visual.end:
            first = visual.end
        if visual.starts[0] < end < visual.end:
            end = visual.starts[0]
    kept = [
        replace(visual, starts=[start - first for start in visual.starts])
        for visual in visuals
        if first <= visual.starts[0] < end
    ]
    return ids[first:end], kept


def _split_at_placeholders(
    text: str, visuals: Sequence[Visual], vision: Vision, picture_text: str, video_text: str
) -> list[str]:
    """Stretches of text, with each visual's placeholder between them, at the odd indices."""
    for_picture = vision.picture_placeholder or picture_text
    reserved = sorted({for_picture, picture_text, video_text})
    pattern = f"({'|'.join(map(re.escape, reserved))})"
    pieces = re.split(pattern, text, maxsplit=len(visuals) + 1)  # one more shows a surplus
    found = pieces[1::2]
    if found == [video_text if visual.fps else for_picture for visual in visuals]:
        return pieces
    if len(found) < len(visuals):
        cause = (
            f", and has {len(found)}. In a chat the template writes them, and many do so only in a "
            "user's message"
        )
    else:
        cause = ". In a chat the template writes them, so the text must hold none"
    placeholders = " or ".join(sorted({for_picture, video_text if vision.videos else for_picture}))
    if picture_text in found and picture_text != for_picture:
        cause += f", and no {picture_text}"
    raise RequestError(
        f"the prompt needs one placeholder ({placeholders}) for each of its {len(visuals)} images "
        f"and videos, in order{cause}.",
        "messages",
    )


def _replace_placeholder(pieces: list[str], index: int, tiling: Tiling) -> None:
    """Put a visual's text at `index`, in place of its placeholder.

    A chat template may have wrapped the placeholder in a start and an end marker. Where the text
    brings markers of its own, that wrapper is dropped from the neighbouring pieces.
    """
    pieces[index] = tiling.text
    opening, closing = tiling.replaced_wrapper
    before = pieces[index - 1]
    after = pieces[index + 1]
    if before.endswith(opening) and after.startswith(closing):
        pieces[index - 1] = before.removesuffix(opening)
        pieces[index + 1] = after.removeprefix(closing)


def _decode_frame(frame: Picture, tiling: Tiling) -> list[bytes]:
    """The RGB pixels of one frame, or of a picture's tiles (row by row) and its overview.

    The *overview* is the whole picture, resized to the size of one tile.
    """
    _, height, width = tiling.shape
    image = frame.decode()
    # Some families' processors resize in stages, and only the same stages give the same pixels.
    for size in tiling.sizes:
        image = image.resize(size, tiling.resample)
    planes = []
    if tiling.tiled:
        for top in range(0, image.height, height):
            for left in range(0, image.width, width):
                planes.append(image.crop((left, top, left + width, top + height)).tobytes())
    planes.append(image.resize((width, height), tiling.resample).tobytes())
    return planes


def _join_runs(visual: PlacedVisual, planes: list[bytes], bidirectional: bool) -> list[Image]:
    """Group the planes (each a frame's or a tile's pixels) into runs, and hash each run.

    The engine keys its cached image features and prefixes by that hash. `bidirectional` says that a
    run's tokens also attend to the later ones among them.
    """
    shape = visual.tiling.shape
    planes_per_run = shape[0]
    missing = -len(planes) % planes_per_run
    planes = planes + [planes[-1]] * missing  # a video's last frame fills its last run
    images = []
    for index, start in enumerate(visual.starts):
        pixels = b"".join(planes[index * planes_per_run : (index + 1) * planes_per_run])
        digest = hashlib.sha256(repr(shape).encode())
        digest.update(pixels)
        images.append(Image(digest.hexdigest(), start, visual.tokens, shape, pixels, bidirectional))
    return images
