"""The published forms of Gemma's towers and processors are read, and others are refused."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from manylora.checkpoint.files import RandomTensors
from manylora.layers.builder import LayerBuilder
from manylora.models.registry import find_family, parse_config
from manylora.ops.config import BackendConfig
from manylora.ops.reference.backend import ReferenceBackend
from manylora.runner.sizing import step_limits
from manylora.spec.errors import AdapterError, ModelError
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from manylora.spec.settings import Settings
from tests.adapters.formats.test_experts import factors, load
from tests.models.test_gemma_and_ministral_configs import GEMMA_4

LARGE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
LARGE_TOWER |= {"num_attention_heads": 16}
ROPE = {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
PUBLISHED = {
    "gemma-3-4b": {
        "model_type": "gemma3",
        "image_token_index": 262144,
        "mm_tokens_per_image": 256,
        "text_config": {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
        | {"sliding_window": 1024},
        "vision_config": LARGE_TOWER
        | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "gemma-4-e4b": {
        "model_type": "gemma4",
        "text_config": GEMMA_4["E4B"],
        "vision_config": ROPE | {"use_clipped_linears": True, "standardize": False},
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4",
        "text_config": GEMMA_4["26B-A4B"],
        "vision_config": LARGE_TOWER
        | ROPE
        | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True},
    },
}
GEMMA_3_PICTURES = {"size": {"height": 896, "width": 896}, "resample": 2, "do_pan_and_scan": None}
GEMMA_4_PICTURES = {"do_normalize": False, "max_soft_tokens": 280, "pooling_kernel_size": 3}
GEMMA_4_PICTURES |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "patch_size": 16}


def published(name, tower=None, pictures=None, **outer):
    """config.json with the processor's files, as `read_model` joins them."""
    config = deepcopy(PUBLISHED[name]) | outer
    config["vision_config"] |= tower or {}
    if config["model_type"] == "gemma3":
        files = {"preprocessor_config.json": GEMMA_3_PICTURES | (pictures or {})}
        files["processor_config.json"] = {"image_seq_length": 256}
    else:
        videos = GEMMA_4_PICTURES | {"do_normalize": True, "max_soft_tokens": 70}
        both = {"image_processor": GEMMA_4_PICTURES | (pictures or {}), "video_processor": videos}
        files = {"processor_config.json": both}
    return config | {"processors": files}


class NotedTensors(RandomTensors):
    """Notes the shape of each tensor that is asked for, and gives it no memory."""

    def __init__(self):
        super().__init__(torch.device("meta"), torch.bfloat16)
        self.shapes = {}

    def read(self, name, shape, *part):
        self.shapes[name] = shape
        return torch.empty(shape, device="meta" if shape else "cpu")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_tower_reads_just_the_tensors_that_transformers_saves(name):
    spec, meta = parse_config(published(name)), torch.device("meta")
    sites, tensors = model_sites(spec), NotedTensors()
    limits = step_limits(Settings(model=name), spec, meta)
    config = BackendConfig(sites, page_layout(spec, sites, 2), limits, meta, torch.bfloat16)
    find_family(spec.family).tower(LayerBuilder(spec, tensors, ReferenceBackend(config)))
    with meta:
        theirs = AutoConfig.for_model(**deepcopy(PUBLISHED[name]))
        saved = AutoModelForImageTextToText.from_config(theirs).state_dict()
    assert tensors.shapes == {
        spec.names.canonical(key): tuple(tensor.shape)
        for key, tensor in saved.items()
        if "language_model" not in key and key != "lm_head.weight"
    }
    tokens = spec.vision.tile_picture((1000, 700), "#").text.count("#")
    assert tokens == (256 if spec.family == "gemma3" else 280)


def test_a_default_step_holds_the_largest_picture_beside_every_sequence():
    spec = parse_config(published("gemma-4-26b-a4b", pictures={"max_soft_tokens": 1120}))
    limits = step_limits(Settings(model=""), spec, torch.device("cpu"))
    assert 1120 + limits.sequences <= limits.tokens < 1300


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma-3-4b", {"tower": {"hidden_act": "gelu"}}),
        ("gemma-3-4b", {"pictures": {"size": {"height": 448, "width": 448}}}),
        ("gemma-3-4b", {"mm_tokens_per_image": 200}),
        ("gemma-4-e4b", {"tower": {"hidden_activation": "silu"}}),
        ("gemma-4-e4b", {"tower": {"num_key_value_heads": 4}}),
        ("gemma-4-e4b", {"tower": {"head_dim": 128}}),
        ("gemma-4-e4b", {"tower": {"position_embedding_size": 100}}),
        ("gemma-4-e4b", {"pictures": {"pooling_kernel_size": 2}}),
        ("gemma-4-e4b", {"pictures": {"max_soft_tokens": 0}}),
    ],
)
def test_what_is_not_computed_is_refused_by_name(name, change):
    [field] = change.get("tower") or change.get("pictures") or change
    with pytest.raises(ModelError, match=field):
        parse_config(published(name, **change))


def test_lora_around_a_clipped_linear_loads_only_if_it_is_untrained():
    """Some trainers patch PEFT to wrap the module itself, and not the `linear` inside it."""
    spec = parse_config(published("gemma-4-e4b"))
    text = factors({"model.language_model.layers.0.mlp.up_proj": (10240, 2560)})
    tower = factors({"model.vision_tower.encoder.layers.0.self_attn.q_proj": (768, 768)})
    untrained = {key: value * ("lora_A" in key) for key, value in tower.items()}
    assert load(spec, text | untrained).digest == load(spec, text).digest
    with pytest.raises(AdapterError, match=r"q_proj.*vision tower"):
        load(spec, text | tower)
