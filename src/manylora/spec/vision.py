"""A vision tower's architecture, and how pictures are resized for it."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.shards import Cutter, Site

#: `read_vision` looks for the content of these files in `config["processors"]`, by name.
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
VISUAL, SIGLIP = "model.visual.", "model.vision_model."

_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "resample": 3,
}
_GRID = {"patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2, "hidden_act": "silu"}
#: What transformers assumes where the files are silent: for the tower, pictures and frames.
_DEFAULTS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "qwen2_5_vl": (
        _GRID
        | {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16}
        | {"out_hidden_size": 3584, "window_size": 112, "fullatt_block_indexes": (7, 15, 23, 31)}
        | {"tokens_per_second": 4, "image_token_id": 151655, "video_token_id": 151656},
        _CLIP | {"size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}},
        _CLIP | {"size": {"shortest_edge": 28 * 28 * 128, "longest_edge": 28 * 28 * 768}},
    ),
    "glm4v": (
        _GRID
        | {"depth": 24, "hidden_size": 1536, "intermediate_size": 13696, "num_heads": 12}
        | {"out_hidden_size": 4096, "image_size": 336, "rms_norm_eps": 1e-5}
        | {"image_token_id": 151343, "video_token_id": 151344},
        _CLIP | {"size": {"shortest_edge": 112 * 112, "longest_edge": 28 * 28 * 15000}},
        _CLIP | {"size": {"shortest_edge": 112 * 112, "longest_edge": 28 * 28 * 60000}},
    ),
    "idefics3": (
        {"num_hidden_layers": 12, "hidden_size": 1152, "intermediate_size": 3072}
        | {"num_attention_heads": 16, "image_size": 224, "patch_size": 32, "scale_factor": 2}
        | {"hidden_act": "gelu_pytorch_tanh", "image_token_id": 128257},
        {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3, "resample": 1}
        | {"size": {"longest_edge": 4 * 364}},
        {},
    ),
}


class Resizing(msgspec.Struct, frozen=True):
    least: int  # pixels
    most: int  # pixels: of a frame for Qwen, of all frames for GLM, of a side for Idefics3
    resample: int  # Pillow's number for the filter
    shared: int | None = None  # pixels that a video's runs of frames have between them


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    family: str
    layers: int
    hidden: int
    heads: int
    intermediate: int
    projector: int  # the inner width of its MLP, if it has one
    out: int  # the text model's hidden size
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    frames: int  # in a patch
    side: int  # pixels along the side of the table of learned positions; 0 without one
    norm_eps: float
    qkv_bias: bool
    theta: float
    window: int  # pixels along a window's side, in layers that are not `full`
    full: frozenset[int]
    per_second: float  # how far a video's second moves the time axis; 0 if times are text
    image_token: int
    video_token: int | None
    mean: tuple[float, ...]  # for each channel, from 0 to 255
    deviation: tuple[float, ...]
    has_processor: bool  # else the model's own sizes are unknown, and it is given no images
    pictures: Resizing
    videos: Resizing | None
    tiled: bool  # whether a large picture is split

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def unit(self) -> int:
        """Pixels along a token's side."""
        return self.patch * self.merge

    @property
    def largest(self) -> tuple[int, int, int]:
        """A shape with as many pixels as any `Image` has."""
        if not self.videos:
            return 1, self.side, self.side
        most = max(self.pictures.most, self.videos.most)
        area = most // self.frames if self.family == "glm4v" else most
        side = math.ceil(math.sqrt(area) / self.unit) * self.unit
        return self.frames, side, side

    def tokens(self, shape: tuple[int, int, int]) -> int:
        return (shape[1] // self.unit) * (shape[2] // self.unit)

    def sites(self, cut: Cutter) -> dict[str, Site]:
        """Of the tower and its projector, by role."""
        roles = {
            f"{index}.{role}": site
            for index in range(self.layers)
            for role, site in self._block(cut, index).items()
        }
        merged, inner = self.hidden * self.merge**2, cut.inner(self.projector or 1)
        path = f"{VISUAL}merger."
        if self.family == "idefics3":
            module = "model.connector.modality_projection.proj"
            return roles | {"projector": cut.whole(module, merged, self.out)}
        if self.family == "glm4v":
            gate_up = dict.fromkeys((f"{path}gate_proj", f"{path}up_proj"), inner)
            return roles | {
                "projector": cut.whole(f"{path}proj", self.out, self.out),
                "projector.up": cut.column(self.out, gate_up),
                "projector.down": cut.row(f"{path}down_proj", inner, self.out),
            }
        return roles | {
            "projector.up": cut.column(merged, {f"{path}mlp.0": inner}, True),
            "projector.down": cut.row(f"{path}mlp.2", inner, self.out, True),
        }

    def _block(self, cut: Cutter, index: int) -> dict[str, Site]:
        hidden, bias, inner = self.hidden, self.family != "glm4v", cut.inner(self.intermediate)
        heads = hidden, cut.shard.heads(self.heads, self.heads)[0].times(self.head_dim)
        if self.family == "idefics3":
            path, fused = f"{SIGLIP}encoder.layers.{index}.", ""
            out, ups, down = "self_attn.out_proj", ["fc1"], "fc2"
        else:
            path, fused = f"{VISUAL}blocks.{index}.", f"{VISUAL}blocks.{index}.attn.qkv"
            out, ups, down = "attn.proj", ["gate_proj", "up_proj"], "down_proj"
        qkv = {f"{path}self_attn.{x}_proj": heads for x in "qkv"}
        return {
            "qkv": cut.column(hidden, qkv, self.qkv_bias, fused),
            "o": cut.row(path + out, heads, hidden, bias),
            "up": cut.column(hidden, {f"{path}mlp.{up}": inner for up in ups}, bias),
            "down": cut.row(f"{path}mlp.{down}", inner, hidden, bias),
        }


def read_vision(config: Mapping[str, Any]) -> Vision:
    """From the whole of config.json."""
    family = config["model_type"]
    defaults, for_pictures, for_videos = _DEFAULTS[family]
    outer = {
        k: config[k] for k in ("image_token_id", "video_token_id", "scale_factor") if k in config
    }
    tower = defaults | (config.get("vision_config") or {}) | outer
    glm, siglip = family == "glm4v", family == "idefics3"
    processor = _processor(config, "image_processor", PROCESSOR_FILES[:1])
    pictures = for_pictures | processor
    videos = for_videos | _processor(config, "video_processor", PROCESSOR_FILES[1::-1])

    def size(*keys: str) -> int:
        value = next((tower[key] for key in keys if key in tower), 1)
        if type(value) is not int or value < 1:
            raise ModelError(f"vision_config: {keys[0]} is {value!r}, not a positive whole number.")
        return value

    def require(name: str, found: Any, wanted: Any) -> None:
        if found != wanted:
            raise ModelError(f"the vision tower's {name} is {found!r}; {wanted!r} is supported.")

    hidden, heads = size("hidden_size"), size("num_attention_heads", "num_heads")
    patch, merge = size("patch_size"), size("spatial_merge_size", "scale_factor")
    out = (config.get("text_config") or config).get("hidden_size", tower.get("out_hidden_size"))
    require("hidden_act", tower["hidden_act"], defaults["hidden_act"])
    require("out_hidden_size", tower.get("out_hidden_size", out), out)
    require("number of channels", tower.get("in_channels", tower.get("num_channels", 3)), 3)
    if hidden % (heads if siglip else 4 * heads):
        raise ModelError(f"the vision tower's width of {hidden} does not suit {heads} heads.")
    scale = pictures.get("rescale_factor", 1 / 255)
    fixed = dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True) | {
        "patch_size": patch,
        "merge_size": merge,
        "rescale_factor": scale,
    }
    for kind, given in {"pictures": pictures, "videos": pictures if siglip else videos}.items():
        for key, wanted in fixed.items():
            require(f"{key} for {kind}", given.get(key, wanted), wanted)
        for key in ("image_mean", "image_std"):
            require(f"{key} for {kind}", _channels(given[key]), _channels(pictures[key]))
    side = size("image_size") if glm or siglip else 0
    if siglip:
        require(
            "max_image_size", pictures.get("max_image_size", {}).get("longest_edge", side), side
        )
    layers = size("num_hidden_layers", "depth")
    return Vision(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        intermediate=size("out_hidden_size" if glm else "intermediate_size"),
        projector=size("intermediate_size") if glm else 0 if siglip else hidden * merge**2,
        out=out or 4096,
        patch=patch,
        merge=merge,
        frames=size("temporal_patch_size"),
        side=side,
        norm_eps=float(tower.get("rms_norm_eps" if glm else "layer_norm_eps", 1e-6)),
        qkv_bias=bool(tower.get("attention_bias")) if glm else True,
        theta=float((tower.get("rope_parameters") or {}).get("rope_theta", 10000.0)),
        window=size("window_size"),
        full=frozenset(tower.get("fullatt_block_indexes", range(layers))),
        per_second=float(tower.get("tokens_per_second", 0)),
        image_token=int(tower["image_token_id"]),
        video_token=None if siglip else int(tower["video_token_id"]),
        mean=tuple(x / scale for x in _channels(pictures["image_mean"])),
        deviation=tuple(x / scale for x in _channels(pictures["image_std"])),
        has_processor=bool(processor),
        pictures=_resizing(pictures, patch * merge),
        videos=None if siglip else _resizing(videos, patch * merge),
        tiled=siglip and bool(pictures.get("do_image_splitting", True)),
    )


def _processor(config: Mapping[str, Any], part: str, names: tuple[str, ...]) -> dict[str, Any]:
    """transformers 5 saves a part inside processor_config.json, and 4 in a file of its own."""
    files = config.get("processors", {})
    found = files.get("processor_config.json", {}).get(part), *map(files.get, names)
    return {k: v for k, v in next(filter(None, found), {}).items() if v is not None}


def _channels(given: Any) -> list[float]:
    return list(given) if isinstance(given, list | tuple) else [given] * 3


def _resizing(given: dict[str, Any], unit: int) -> Resizing:
    size = given["size"]
    least = given.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or 1
    most = given.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    if not most:
        raise ModelError(f"the preprocessor's size is {size}, which has no longest_edge.")
    budget = int(given.get("max_video_tokens", 128000) * unit * unit * 0.9)
    shared = budget if given.get("cap_pixels_per_frame") else None
    return Resizing(int(least), int(most), int(given["resample"]), shared)
