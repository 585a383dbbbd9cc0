"""What the front and the runner must know of a vision tower, whatever its family.

The tower cuts pixels into square *patches*, and merges a square of patches into each token. A *run*
is what one call of the tower turns into tokens: a picture, a tile of one, or a few video frames.

The *front* is the process of the HTTP server or of `LLM`, which sends the engine its requests.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from manylora.spec.model.shards import Roles, SiteMaker

#: The files in which transformers saves how pictures and videos are prepared.
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)

Size = tuple[int, int]  # width and height, in pixels
RunShape = tuple[int, int, int]  # frames, height and width


@dataclass(frozen=True)
class Resizing:
    """A processor's limits on a picture's or a video's size. Each family says what they count."""

    least: int  # pixels
    most: int  # pixels
    resample: int  # Pillow's number for the filter
    shared: int | None = None  # a video's budget of pixels, divided equally among its runs


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How one picture or video becomes runs of equal shape, and how the prompt spells those.

    There are several `sizes` if the family's processor resizes in stages, as that of Idefics3 does.
    Resizing straight to the last size would give other pixels.
    """

    text: str  # replaces the prompt's placeholder, and repeats it for each of the image's tokens
    shape: RunShape
    times: Sequence[int]  # for each run, its position on M-RoPE's time axis, or 0
    sizes: Sequence[Size]  # a frame is resized to each of these in turn
    resample: int
    tiled: bool = False  # whether the picture is cut into tiles, which an overview follows
    # If a chat template has put the placeholder between these two texts, `text` replaces them too.
    replaced_wrapper: tuple[str, str] = ("", "")


@dataclass(frozen=True, kw_only=True)
class Vision(ABC):
    """A family's subclass adds its own sizes, and resizes exactly as its own processor does."""

    layers: int
    hidden: int
    heads: int
    intermediate: int
    out: int  # the text model's hidden size
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    frames: int  # in a patch
    norm_eps: float
    image_token: int
    video_token: int | None
    mean: tuple[float, ...]  # for each channel, on a scale from 0 to 255
    deviation: tuple[float, ...]
    has_processor: bool  # without one the model's own sizes are unknown, and it is given no images
    pictures: Resizing
    videos: Resizing | None  # None if it takes no videos
    # DeepStack: each of these blocks of the tower gives further features. The i-th's are added to
    # the hidden states of the image's tokens after the text model's i-th layer.
    deepstack_blocks: tuple[int, ...] = ()
    # Whether, in some of the text model's layers, a run's tokens see each other in both directions.
    bidirectional: bool = False
    # What a chat template writes for a picture, if that is not the text of `image_token`.
    picture_placeholder: str | None = None
    # Pairs of token ids. Wherever the first stands, the text model looks the second one up.
    embedded_as: tuple[tuple[int, int], ...] = ()

    @property
    def feature_width(self) -> int:
        """What the tower gives for a token: its embedding, and then DeepStack's features."""
        return self.out * (1 + len(self.deepstack_blocks))

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def unit(self) -> int:
        """The pixels along a token's side."""
        return self.patch * self.merge

    def tokens(self, shape: RunShape) -> int:
        _, height, width = shape
        return (height // self.unit) * (width // self.unit)

    @abstractmethod
    def sites(self, make: SiteMaker) -> Roles:
        """The linear layers of the tower and its projector, by the names that its code uses."""

    @abstractmethod
    def largest_run(self, max_tokens: int) -> RunShape:
        """A shape with as many pixels as any run of at most so many tokens, to measure memory."""

    @abstractmethod
    def tile_picture(self, size: Size, picture_mark: str) -> Tiling:
        """Plan the resizing, the runs and the prompt's text for a picture of this size.

        `picture_mark` is the text of `image_token`.
        """

    def tile_video(
        self, size: Size, frames: int, fps: float, video_mark: str, picture_mark: str
    ) -> Tiling:
        """A family that has `videos` overrides this. The marks are its two tokens' texts."""
        raise NotImplementedError
