"""A prompt's pictures and videos, from their sources to what the engine takes.

Their headers alone say which tokens they become. So a prompt is cut or refused before any decoding.
"""

import asyncio
import hashlib
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from manylora.frontend.multimodal.fetching import Fetcher
from manylora.frontend.multimodal.pictures import Picture
from manylora.frontend.multimodal.tiling import Tiling, tile_picture, tile_video
from manylora.frontend.text.chat_messages import Visual
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.messages import Image
from manylora.spec.options import Quotas
from manylora.spec.vision import Vision

T = TypeVar("T")
MAX_HELD = 2**32  # bytes of pixels in open requests, beyond which new ones with images wait
_THREADS = 4


@dataclass(frozen=True)
class Shown:
    """A picture or a video in a prompt."""

    frames: list[Picture]
    tiling: Tiling
    tokens: int  # in each run
    starts: Sequence[int] = ()  # of its runs

    @property
    def end(self) -> int:
        return self.starts[-1] + self.tokens

    @property
    def bytes(self) -> int:
        return 3 * len(self.starts) * int(np.prod(self.tiling.shape))


class Media:
    def __init__(self, vision: Vision | None, quotas: Quotas, hosts: Sequence[str]) -> None:
        self._vision, self._quotas, self._hosts = vision, quotas, hosts
        self._threads = ThreadPoolExecutor(_THREADS, "manylora-images")
        self._held, self._freed = 0, asyncio.Event()

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def check(self, visuals: Sequence[Visual]) -> None:
        """What can be refused without reading anything."""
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
        self._at_most(len(visuals), "images and videos", "max_images")
        self._at_most(sum(len(v.frames) for v in visuals if v.fps), "frames", "max_frames")

    async def expand(
        self, text: str, visuals: Sequence[Visual], tokenizer: Tokenizer
    ) -> tuple[str, list[Shown]]:
        """Replace each one's placeholder by its tokens' text."""
        if not visuals or not (vision := self._vision):
            return text, []
        picture, video = map(tokenizer.spelling, self._marks)
        pieces = re.split(
            f"({re.escape(picture)}|{re.escape(video)})", text, maxsplit=len(visuals) + 1
        )
        if pieces[1::2] != [video if visual.fps else picture for visual in visuals]:
            cause = (
                f", and has {found}. In a chat the template writes them, and many do so only in a "
                "user's message"
                if (found := len(pieces) // 2) < len(visuals)
                else ". In a chat the template writes them, so the text must hold none"
            )
            raise RequestError(
                f"the prompt needs one placeholder ({' or '.join(sorted({picture, video}))}) for "
                f"each of its {len(visuals)} images and videos, in order{cause}.",
                "messages",
            )
        async with aclosing(Fetcher(self._hosts, self._quotas)) as fetcher:
            opened = await self._open(visuals, fetcher)
        shown = []
        for visual, frames in zip(visuals, opened, strict=True):
            size = frames[0].width, frames[0].height
            if visual.fps:
                tiling = tile_video(vision, size, len(frames), visual.fps, video, picture)
            else:
                tiling = tile_picture(vision, size, picture)
            shown.append(Shown(frames, tiling, vision.tokens(tiling.shape)))
        pieces[1::2] = [each.tiling.text for each in shown]
        return "".join(pieces), shown

    def locate(self, shown: list[Shown], ids: list[int]) -> list[Shown]:
        if not shown:
            return shown
        places = np.flatnonzero(np.isin(ids, self._marks))
        counts = [each.tokens * len(each.tiling.times) for each in shown]
        if len(places) != sum(counts):
            raise RequestError("the tokenizer does not keep images' placeholders.", "messages")
        parts = zip(shown, np.split(places, np.cumsum(counts)[:-1]), strict=True)
        return [replace(each, starts=mine[:: each.tokens].tolist()) for each, mine in parts]

    async def hold(self, size: int, waits: bool) -> Callable[[], None]:
        """Count these bytes until the result is called. Who holds some already must not wait."""
        while waits and self._held > MAX_HELD:
            self._freed.clear()
            await self._freed.wait()
        self._held += size

        def release() -> None:
            self._held -= size
            self._freed.set()

        return release

    async def decode(self, shown: Sequence[Shown]) -> tuple[Image, ...]:
        """A frame at a time, so that requests take turns."""
        images: list[Image] = []
        for each in shown:
            planes: list[bytes] = []
            for frame in each.frames:
                planes += await self._run(_planes, frame, each.tiling)
            images += await self._run(_images, each, planes)
        return tuple(images)

    def positions(self, shown: Sequence[Shown], length: int) -> bytes:
        """As in `Request`. Text counts on from the highest position before it."""
        assert self._vision
        places = np.empty((3, length), np.int32)
        done = following = 0
        for each in shown:
            _, height, width = each.tiling.shape
            grid = np.indices((1, height // self._vision.unit, width // self._vision.unit))
            for index, (start, time) in enumerate(zip(each.starts, each.tiling.times, strict=True)):
                if not index or start > done:  # else a video goes on
                    places[:, done:start] = following + np.arange(start - done)
                    origin = following + start - done
                done = start + each.tokens
                places[:, start:done] = origin + grid.reshape(3, -1) + [[time], [0], [0]]
                following = int(places[:, done - 1].max()) + 1
        places[:, done:] = following + np.arange(length - done)
        return places.tobytes()

    @property
    def _marks(self) -> tuple[int, int]:
        assert self._vision
        image, video = self._vision.image_token, self._vision.video_token
        return image, image if video is None else video

    async def _open(self, visuals: Sequence[Visual], fetcher: Fetcher) -> list[list[Picture]]:
        opened: list[list[Picture]] = []
        pixels = 0
        for visual in visuals:
            opened.append([])
            for index, source in enumerate(visual.frames):
                where = f"frame {index} of {visual.where}" if visual.fps else visual.where
                if isinstance(source, str) and source[:5].lower() != "data:":
                    source = await fetcher.fetch(source, where)
                opened[-1].append(picture := await self._run(Picture, source, where, self._quotas))
                pixels += picture.width * picture.height
                self._at_most(pixels, "pixels", "max_prompt_pixels")
        return opened

    def _at_most(self, count: int, what: str, quota: str) -> None:
        if count > (limit := getattr(self._quotas, quota)):
            flag = quota.replace("_", "-")
            raise RequestError(f"the prompt has more than {limit} {what} (--{flag}).", "messages")

    async def _run(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)


def cut(ids: list[int], shown: list[Shown], first: int, end: int) -> tuple[list[int], list[Shown]]:
    """Keep the tokens from `first` to `end`, less all of an image that is not wholly there."""
    for each in shown:
        first = each.end if each.starts[0] < first < each.end else first
        end = each.starts[0] if each.starts[0] < end < each.end else end
    kept = [each for each in shown if first <= each.starts[0] < end]
    return ids[first:end], [replace(e, starts=[at - first for at in e.starts]) for e in kept]


def _planes(frame: Picture, tiling: Tiling) -> list[bytes]:
    return tiling.planes(frame.decode())


def _images(shown: Shown, planes: list[bytes]) -> list[Image]:
    shape = depth, _, _ = shown.tiling.shape
    planes = planes + planes[-1:] * (-len(planes) % depth)  # a video's last frame fills its run
    images = []
    for index, start in enumerate(shown.starts):
        pixels = b"".join(planes[index * depth : (index + 1) * depth])
        digest = hashlib.sha256(repr(shape).encode())
        digest.update(pixels)
        images.append(Image(digest.hexdigest(), start, shown.tokens, shape, pixels))
    return images
