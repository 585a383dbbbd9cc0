"""What is particular to Qwen3-VL's tower. Whole chats in mixed batches are in `test_vision.py`."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

from manylora.checkpoint.files import Checkpoint
from manylora.models.registry import parse_config, read_model
from manylora.ops.quantized import FP8
from manylora.spec.errors import ModelError
from manylora.spec.model.sites import model_sites
from tests.checkpoint.test_names import MLP, whole, written
from tests.frontend.test_multimodal import prepare, with_videos
from tests.models.test_configs import saved, shape
from tests.support.checks import TOLERANCE
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.vision import (
    IMAGE,
    TARGETS,
    VIDEO,
    Oracle,
    Processor,
    ask,
    picture,
    resize_qwen3,
    save_adapter,
)

ROPE = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
TEXT = {"head_dim": 128, "rope_theta": 5000000, "rope_scaling": ROPE}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
PUBLISHED = {  # 4B and 30B-A3B with fewer layers, as transformers 4 wrote them
    "qwen3_vl": {
        "tie_word_embeddings": True,
        "text_config": shape("qwen3_vl_text", 151936, 2560, 9728, 4, 32, 8, 262144) | TEXT,
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
        | {"out_hidden_size": 2560, "deepstack_visual_indexes": [5, 11, 17]},
    },
    "qwen3_vl_moe": {
        "text_config": shape("qwen3_vl_moe_text", 151936, 2048, 6144, 4, 32, 4, 262144)
        | TEXT
        | EXPERTS
        | {"norm_topk_prob": True, "mlp_only_layers": []},
        "vision_config": {"model_type": "qwen3_vl_moe", "out_hidden_size": 2048},
    },
}


def published(family, part="text_config", **changes):
    config = PUBLISHED[family]
    return config | {"model_type": family, part: config[part] | changes}


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_config_gives_the_model_that_transformers_builds(family, tmp_path):
    spec = read_model(saved(tmp_path, published(family)))
    config = AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    linears = {
        spec.names.canonical(f"model.{name}"): tuple(module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    assert linears.items() <= model_sites(spec).modules.items()
    assert spec.tied == config.tie_word_embeddings
    rotary = type(model.language_model.rotary_emb)(config.text_config)
    torch.testing.assert_close(torch.tensor(spec.rope.frequencies), rotary.inv_freq)
    by_axis = torch.arange(3)[:, None].repeat(1, 64)
    assert list(spec.rope.axes) == rotary.recomposition_frequencies(by_axis)[:64].tolist()
    config.save_pretrained(tmp_path)
    assert read_model(tmp_path) == spec


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("vision_config", {"deepstack_visual_indexes": [16, 8]}),
        ("vision_config", {"deepstack_visual_indexes": [27]}),
        ("vision_config", {"num_position_embeddings": 2000}),
        ("vision_config", {"hidden_act": "silu"}),
        ("text_config", {"norm_topk_prob": False}),
    ],
)
def test_what_is_not_computed_is_refused_by_name(part, change):
    with pytest.raises(ModelError, match=min(change)):
        parse_config(published("qwen3_vl_moe", part, **change))


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_of_experts_are_read_either_way_round(vision_base, transposed, tmp_path):
    base = vision_base("qwen3_vl_moe")
    experts = Oracle(base).inner.language_model.layers[1].mlp.experts
    stacks = {f"{MLP}.experts.{name}": stack.data for name, stack in experts.named_parameters()}
    if transposed:
        stacks = {name: stack.mT.contiguous() for name, stack in stacks.items()}
    save_file(stacks, tmp_path / "model.safetensors")
    checkpoint = Checkpoint.of(read_model(base), tmp_path)
    matrices = *experts.gate_up_proj[1].chunk(2), experts.down_proj[1]
    for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
        assert torch.equal(whole(checkpoint, f"{MLP}.experts.1.{name}_proj", matrix.shape), matrix)


def test_fp8_scales_are_transposed_with_their_stack(vision_base, tmp_path):
    codes, scales = torch.randn(2, 64, 96).to(FP8), torch.rand(2, 4, 6)
    name = f"{MLP}.experts.gate_up_proj"
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    names = read_model(vision_base("qwen3_vl_moe")).names
    checkpoint = written(tmp_path, {name: codes, f"{name}_scale_inv": scales}, config, names)
    expected = codes[1].float() * torch.kron(scales[1], torch.ones(16, 16))
    found = whole(checkpoint, f"{MLP}.experts.1.up_proj", (48, 64))
    torch.testing.assert_close(found.dequantize(), expected.T[48:])


@pytest.mark.parametrize("count", [2, 3, 9, 40])
@pytest.mark.parametrize("capped", [False, True])
def test_a_videos_size_is_transformers(vision_base, tmp_path, count, capped):
    size = {"shortest_edge": 512, "longest_edge": 20000}
    fields = {"size": size, "cap_pixels_per_frame": capped, "max_video_tokens": 20, "max_pixels": 9}
    vision = read_model(with_videos(vision_base("qwen3_vl"), tmp_path, **fields)).vision
    most = count * max(min(20 * 64, 20000 // count), 537) if capped else 20000
    for width, height in [(3, 50), (9, 9), (80, 80), (131, 47)]:
        found = vision.tile_video((width, height), count, 2, "v", "p").shape
        assert found == (2, *resize_qwen3(count, height, width, 2, 8, 512, most))


def test_a_template_need_not_wrap_a_video(vision_base, tmp_path):
    wrapped, chat = vision_base("qwen3_vl"), ask("a", [picture(20, 20)] * 3, "b")
    bare = with_videos(wrapped, tmp_path)
    template = Processor(wrapped).template
    for wrapper in ("<|vision_start|>", "<|vision_end|>"):
        template = template.replace(wrapper, "")
    (bare / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert prepare(bare, chat) == prepare(wrapped, chat)


def submit(local, base, chat, digest, max_tokens):
    ids, images, positions = prepare(base, chat)
    return local.submit(
        ids,
        digest,
        images=images,
        positions=np.int32(positions).tobytes(),
        max_tokens=max_tokens,
        logit_bias={IMAGE: -99, VIDEO: -99},
    )


def error(answer, oracle, inputs):
    wanted = oracle.distributions(inputs, answer.tokens)[range(len(answer.tokens)), answer.tokens]
    return (answer.logprobs.flatten() - wanted).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5"])
def test_preempted_chats_go_on_the_same(vision_base, family, tmp_path):
    """Without a prefix cache, a preempted sequence needs its images' features again."""
    base = vision_base(family)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if family.endswith("moe") else None
    path = save_adapter(tmp_path, base, TARGETS["all"], target_parameters=stacks)
    roomy = Local(base)
    digest = roomy.load(path)
    pages = roomy.engine.scheduler.adapters.footprints[digest].pages
    pages += 44 if family.startswith("qwen3_5") else 26  # recurrent states take pages too
    local = Local(base, pages=pages, max_num_batched_tokens=23, prefix_caching=False)
    local.load(path)
    chats = [ask("what is", picture(60, 45, seed), "?") for seed in range(4)]
    answers = [submit(local, base, chat, digest, max_tokens=160) for chat in chats]
    local.run()
    assert local.engine.stats().preemptions
    oracle, processor = Oracle(base, path), Processor(base)
    for chat, answer in zip(chats, answers, strict=True):
        assert error(answer, oracle, processor(chat)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8-small-blocks", "gptq-4", "awq"])
def test_a_quantized_text_model_takes_pictures(vision_base, form, tmp_path):
    base, chat = vision_base("qwen3_vl"), ask("what is", picture(60, 45), "?")
    quantized, plain = quantize_model(base, tmp_path, form)
    assert len(load_file(quantized / "model.safetensors")) > len(Oracle(base).model.state_dict())
    path = save_adapter(tmp_path / "a", plain, TARGETS["all"])
    local = Local(quantized)
    answer = submit(local, base, chat, local.load(path), max_tokens=4)
    local.run()
    assert error(answer, Oracle(plain, path), Processor(base)(chat)) < TOLERANCE


@pytest.mark.slow
def test_deepstack_on_the_triton_kernels_in_the_interpreter(vision_base, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("with a GPU, kernels are compiled, and test_vision.py runs them")
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr("manylora.runner.startup.make_backend", backend)
    base, chat = vision_base("qwen3_vl"), ask(picture(30, 20))
    path = save_adapter(tmp_path, base, TARGETS["all"])
    local = Local(base, max_num_batched_tokens=48)
    answer = submit(local, base, chat, local.load(path), max_tokens=2)
    local.run()
    assert error(answer, Oracle(base, path), Processor(base)(chat)) < TOLERANCE
