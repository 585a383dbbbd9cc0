"""Reads a vision tower's config, and its processors' settings for pictures and videos."""

from collections.abc import Mapping
from typing import Any

from manylora.spec.errors import ModelError
from manylora.spec.model.vision import Resizing

Fields = Mapping[str, Any]

CLIP_NORMALIZATION = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "resample": 3,
}
# These belong to the tower, but stand in the outer config.
_OUTER_KEYS = (
    "image_token_id",
    "image_token_index",
    "video_token_id",
    "audio_token_id",
    "scale_factor",
    "mm_tokens_per_image",
)


class VisionConfig(dict[str, Any]):
    """The fields of `vision_config`, on top of what transformers assumes where it is silent."""

    def __init__(
        self,
        whole: Fields,
        defaults: Fields,
        picture_defaults: Fields,
        video_defaults: Fields | None,
    ) -> None:
        """`whole` is config.json, with the processors' files by name under "processors".

        Without `video_defaults`, the model takes no videos.
        """
        outer = {key: whole[key] for key in _OUTER_KEYS if key in whole}
        super().__init__({**defaults, **(whole.get("vision_config") or {}), **outer})
        for key in defaults.keys() & {"hidden_act", "hidden_activation"}:
            require(key, self[key], defaults[key])
        self._text = whole.get("text_config") or whole

        files = whole.get("processors", {})
        saved = _processor(files, "image_processor", ["preprocessor_config.json"])
        # Without saved settings the model still loads, but requests with pictures are refused.
        self._has_processor = bool(saved)
        self.pictures = _with_defaults(saved, picture_defaults)
        self.videos = None
        if video_defaults is not None:
            names = ["video_preprocessor_config.json", "preprocessor_config.json"]
            self.videos = _with_defaults(
                _processor(files, "video_processor", names), video_defaults
            )

    def size(self, *keys: str) -> int:
        """The first of these fields that is there, or 1. Families name some sizes differently."""
        value = next((self[key] for key in keys if key in self), 1)
        if type(value) is not int or value < 1:
            raise ModelError(f"vision_config: {keys[0]} is {value!r}, not a positive whole number.")
        return value

    @property
    def rope_theta(self) -> float:
        return float((self.get("rope_parameters") or {}).get("rope_theta", 10000.0))

    def common_fields(self, rotary: bool) -> dict[str, Any]:
        """The fields of `Vision` that all families read alike, once they are checked.

        With `rotary` positions, half of a head's pairs follow the row and half the column.
        """
        hidden = self.size("hidden_size")
        heads = self.size("num_attention_heads", "num_heads")
        patch = self.size("patch_size")
        merge = self.size("spatial_merge_size", "scale_factor", "pooling_kernel_size")
        out = self._text.get("hidden_size", self.get("out_hidden_size"))
        require("out_hidden_size", self.get("out_hidden_size", out), out)
        require("number of channels", self.get("in_channels", self.get("num_channels", 3)), 3)
        head_multiple = 4 if rotary else 1
        if hidden % (heads * head_multiple):
            raise ModelError(f"the vision tower's width of {hidden} does not suit {heads} heads.")

        rescale = self.pictures.get("rescale_factor", 1 / 255)
        self._check_processor("pictures", self.pictures, patch, merge, rescale)
        video_token = None
        video_resizing = None
        if self.videos is not None:
            if self._has_processor:  # without one, the defaults need not agree and are never used
                self._check_processor("videos", self.videos, patch, merge, rescale)
            video_token = int(self["video_token_id"])
            video_resizing = _resizing(self.videos, patch * merge)
        return {
            "layers": self.size("num_hidden_layers", "depth"),
            "hidden": hidden,
            "heads": heads,
            # Idefics3's config may name neither size. Its text model then has this default.
            "out": out or 4096,
            "patch": patch,
            "merge": merge,
            "frames": self.size("temporal_patch_size"),
            "image_token": int(self["image_token_id"]),
            "video_token": video_token,
            # Dividing by `rescale` lets these two apply to raw pixels, from 0 to 255.
            "mean": tuple(x / rescale for x in _by_channel(self.pictures["image_mean"])),
            "deviation": tuple(x / rescale for x in _by_channel(self.pictures["image_std"])),
            "has_processor": self._has_processor,
            "pictures": _resizing(self.pictures, patch * merge),
            "videos": video_resizing,
        }

    def _check_processor(
        self, kind: str, given: Fields, patch: int, merge: int, rescale: float
    ) -> None:
        """Refuse a processor that skips a step, or disagrees with the tower or the pictures'."""
        supported = {
            "do_resize": True,
            "do_rescale": True,
            "patch_size": patch,
            "merge_size": merge,
            "pooling_kernel_size": merge,
            "rescale_factor": rescale,
        }
        for key, wanted in supported.items():
            require(f"{key} for {kind}", given.get(key, wanted), wanted)
        for key in ("image_mean", "image_std"):
            require(f"{key} for {kind}", _by_channel(given[key]), _by_channel(self.pictures[key]))


def require(name: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        raise ModelError(f"the vision tower's {name} is {found!r}; {wanted!r} is supported.")


def _processor(files: Fields, part: str, names: list[str]) -> dict[str, Any]:
    """One processor's saved settings, without nulls.

    transformers 5 saves them as a `part` of processor_config.json, and 4 in a file of their own.
    """
    candidates = [files.get("processor_config.json", {}).get(part), *map(files.get, names)]
    settings: Fields = next((found for found in candidates if found), {})
    return {key: value for key, value in settings.items() if value is not None}


def _with_defaults(saved: Fields, defaults: Fields) -> dict[str, Any]:
    """A processor's whole settings. One that does not normalize has a mean of 0 and a std of 1."""
    settings = {**defaults, **saved}
    if not settings.get("do_normalize", True):
        settings |= {"image_mean": 0.0, "image_std": 1.0}
    return settings


def _by_channel(given: Any) -> list[float]:
    return list(given) if isinstance(given, list | tuple) else [given] * 3


def _resizing(given: Fields, unit: int) -> Resizing:
    """Read a processor's limits, under any of the names that transformers has had for them.

    `unit` is the number of pixels along the side of one token's square.
    """
    if "max_soft_tokens" in given:  # Gemma 4 limits the tokens, and ignores any size.
        tokens = given["max_soft_tokens"]
        if type(tokens) is not int or tokens < 1:
            raise ModelError(f"max_soft_tokens is {tokens!r}, not a positive whole number.")
        return Resizing(1, tokens * unit**2, int(given["resample"]))
    size = given["size"]
    least = given.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 1
    most = given.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    if not most:
        raise ModelError(f"the preprocessor's size is {size}, which has no longest_edge.")
    shared = None
    if given.get("cap_pixels_per_frame"):
        # This bounds the pixels of a whole video.
        # As in transformers, the budget is 90% of `max_video_tokens`.
        shared = int(given.get("max_video_tokens", 128000) * unit * unit * 0.9)
    return Resizing(int(least), int(most), int(given["resample"]), shared)
