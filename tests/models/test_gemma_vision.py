"""Gemma 3's and Gemma 4's chats with images, against transformers and PEFT."""

import json
import random
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from manylora import LLM, AdapterError, RequestError, Sampling
from manylora.models.registry import read_model
from tests.frontend.test_multimodal import prepare
from tests.support import tiny
from tests.support.checks import TOLERANCE
from tests.support.gemma_vision import AUDIO, VARIANTS, Processor, save_model, targets
from tests.support.local import Local
from tests.support.quantized import quantize_model
from tests.support.vision import IMAGE, VIDEO, Oracle, ask, picture, save_adapter

slow = pytest.mark.slow
NO_PLACEHOLDERS = {IMAGE: -99, VIDEO: -99}
GREEDY = Sampling(
    temperature=0, max_tokens=4, ignore_eos=True, logprobs=8, logit_bias=NO_PLACEHOLDERS
)
CAT, DOG = picture(60, 45), picture(60, 45, 1)


class Scene:
    """A model and its adapters. A step holds one picture and a few tokens, but never two."""

    def __init__(self, folder, variant, **tower):
        self.variant = variant
        self.base = save_model(folder / "base", variant, **tower)
        self.step = 41 if variant == "gemma3" else 75
        everything = targets(variant, "language", "tower")
        forms = {
            "language": {"targets": targets(variant, "language")},
            "tower": {"targets": targets(variant, "tower")},
            "all": {"targets": everything},
            "all-linear": {"targets": "all-linear"},
            "dora": {"targets": everything, "use_dora": True},
        }

        @cache
        def path(name):
            seed = list(forms).index(name)
            return save_adapter(folder / name, self.base, seed=seed, **forms[name])

        self.path = path
        self.names = list(forms)
        self.oracle = cache(lambda name: Oracle(self.base, name and path(name)))
        self.processor = Processor(self.base)
        self.chats = [ask("what is", CAT, "?"), ask("in the night"), ask(DOG, picture(9, 70), DOG)]
        if variant != "gemma3":
            frames = [picture(40, 18, seed) for seed in range(2)]
            self.chats.append(ask(CAT, {"type": "video", "video": frames, "fps": 0.013}, "so"))

    def local(self, **settings):
        return Local(self.base, **{"max_num_batched_tokens": self.step} | settings)

    def submit(self, local, chat, name=None, max_tokens=4):
        ids, images, _ = prepare(self.base, chat)
        digest = name and local.load(self.path(name))
        sampling = {"max_tokens": max_tokens, "logit_bias": NO_PLACEHOLDERS}
        return local.submit(ids, digest, images=images, **sampling)

    def error(self, chat, answer, name, oracle=None):
        inputs = self.processor(chat)
        assert answer.request.prompt == inputs["input_ids"][0].tolist()
        wanted = (oracle or self.oracle(name)).distributions(inputs, answer.tokens)
        return (answer.logprobs - wanted[range(len(wanted)), answer.tokens]).abs().max()

    def run_all(self, **settings):
        """Each chat on each adapter through `LLM`: the inputs, the adapter and the result."""
        usual = {"device": "cpu", "dtype": "float32", "max_num_batched_tokens": self.step}
        cases = [(chat, name) for chat in self.chats for name in (*self.names, None)]
        chats, names = zip(*cases, strict=True)
        paths = {name: self.path(name) for name in self.names}
        with LLM(self.base, paths, pool_size=2**25, **usual | settings) as llm:
            results = llm.chat(chats, GREEDY, adapter=names)
        return zip(map(self.processor, chats), names, results, strict=True)

    def check_all(self, **settings):
        for inputs, name, result in self.run_all(**settings):
            assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
            assert self.oracle(name).errors(inputs, result).max() < TOLERANCE, name
            if name and "pixel_values" in inputs:
                assert self.oracle(None).errors(inputs, result).max() > 20 * TOLERANCE, name


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return cache(lambda variant: Scene(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture(params=VARIANTS)
def scene(request, scenes):
    return scenes(request.param)


@pytest.mark.parametrize(
    "variant", ["gemma3", "gemma4-e", pytest.param("gemma4-large", marks=slow)]
)
def test_a_mixed_batch_in_chunks_matches_peft(scenes, variant):
    scene = scenes(variant)
    local = scene.local()
    cases = list(zip(scene.chats, ["all", "all", None, "all"], strict=False))
    local.load(scene.path("all"))
    answers = [scene.submit(local, chat, name) for chat, name in cases]
    local.run()
    for (chat, name), answer in zip(cases, answers, strict=True):
        assert scene.error(chat, answer, name) < TOLERANCE
    assert scene.error(scene.chats[0], answers[0], None) > 20 * TOLERANCE


@pytest.mark.parametrize("variant", ["gemma3", "gemma4-e"])
def test_tokens_and_pixels_equal_the_processors_at_any_size(scenes, variant):
    scene, draw = scenes(variant), random.Random(0).randint
    vision = read_model(scene.base).vision
    sizes = [(1, 1), (2, 150), (400, 2), (120, 84), (70, 1), (71, 1)]
    for size in sizes + [(draw(1, 150), draw(1, 150)) for _ in range(12)]:
        ids, [image], _ = prepare(scene.base, chat := ask("see", picture(*size)))
        wanted = scene.processor(chat)
        assert ids == wanted["input_ids"][0].tolist(), size
        pixels = torch.tensor([*image.pixels]).view(*image.shape[1:], 3)
        pixels = (pixels - torch.tensor(vision.mean)) / torch.tensor(vision.deviation)
        if variant == "gemma3":
            torch.testing.assert_close(pixels.permute(2, 0, 1), wanted["pixel_values"][0])
        else:
            patches = pixels.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).transpose(1, 2)
            patches = patches.reshape(-1, 48)
            torch.testing.assert_close(patches, 2 * wanted["pixel_values"][0, : len(patches)] - 1)


def test_what_is_not_served_is_refused_by_name(scenes, tmp_path):
    base = scenes("gemma3").base
    for parts, message in [
        ([[CAT, DOG]], "takes no videos"),
        ([CAT, "<start_of_image>"], r"one placeholder \(<start_of_image>\).*hold none\."),
        ([CAT, "<image>"], "hold none, and no <image>"),
        ([{"type": "input_audio", "input_audio": {}}], "input_audio"),
    ]:
        with pytest.raises(RequestError, match=message):
            prepare(base, ask(*parts))
    cropping = shutil.copytree(base, tmp_path / "base")
    file = cropping / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_pan_and_scan": True}))
    assert prepare(cropping, ask("text")) == prepare(base, ask("text"))
    with pytest.raises(RequestError, match="do_pan_and_scan"):
        prepare(cropping, ask(CAT))


@slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_chat_and_form_of_adapter_on_two_ranks(variant, tmp_path):
    """Three heads in the tower leave one rank with padding."""
    Scene(tmp_path, variant, heads=3).check_all(tp=2)


@slow
def test_a_prefix_hit_holds_whole_pictures_of_the_same_adapter(scene):
    local = scene.local()
    words = "so many words come before the picture"
    _, [image], _ = prepare(scene.base, ask(words, CAT))
    words += "z" * ((6 - image.start - image.tokens) % 16)  # it ends six tokens into a block
    tail = "and so many more words come after it"
    chats = [ask(words, CAT, tail), ask(words, CAT, tail), ask(words, CAT, "?"), ask(words, DOG)]
    cached = []
    for chat, name in [*((chat, "tower") for chat in chats), (chats[0], None)]:
        answer = scene.submit(local, chat, name)
        local.run()
        assert scene.error(chat, answer, name) < TOLERANCE
        cached.append(answer.outputs[0].cached_tokens)
    [image] = answer.request.images
    before, after = image.start // 16 * 16, (image.start + image.tokens) // 16 * 16
    assert 0 < before <= image.start < after < image.start + image.tokens
    other_question = before if image.bidirectional else after
    assert cached == [0, (len(answer.request.prompt) - 1) // 16 * 16, other_question, before, 0]


@slow
@pytest.mark.parametrize(
    ("variant", "prefix_caching"), [("gemma3", True), ("gemma4-e", True), ("gemma4-large", False)]
)
def test_preempted_chats_go_on_the_same(scenes, variant, prefix_caching):
    scene = scenes(variant)
    roomy = scene.local()
    pages = roomy.engine.scheduler.adapters.footprints[roomy.load(scene.path("all"))].pages
    pages += 36 if variant == "gemma3" else 44
    local = scene.local(pages=pages, prefix_caching=prefix_caching)
    local.load(scene.path("all"))
    chats = [ask("what is", picture(60, 45, seed), "?") for seed in range(4)]
    answers = [scene.submit(local, chat, "all", max_tokens=130) for chat in chats]
    local.run()
    assert local.engine.stats().preemptions
    for chat, answer in zip(chats, answers, strict=True):
        assert scene.error(chat, answer, "all") < TOLERANCE


@slow
def test_a_step_too_small_refuses_only_a_picture_that_must_be_whole(scene):
    local = scene.local(max_num_batched_tokens=23)
    pictured, text = (scene.submit(local, chat) for chat in scene.chats[:2])
    local.run()
    assert scene.error(scene.chats[1], text, None) < TOLERANCE
    if scene.variant == "gemma4-e":
        assert scene.error(scene.chats[0], pictured, None) < TOLERANCE
    else:
        [image] = pictured.request.images
        advice = f"--max-num-batched-tokens to at least {image.tokens}."
        assert pictured.outputs[0].failure.message.endswith(advice)


@slow
def test_placeholders_without_images_are_embedded_as_transformers_does(scene):
    tokens = [5, IMAGE, 9, VIDEO, 11, AUDIO, 40]
    answer = scene.local().generate(tokens, max_tokens=1)
    wanted = scene.oracle(None).distributions({"input_ids": torch.tensor([tokens])}, answer.tokens)
    assert abs(answer.logprobs[0] - wanted[0, answer.tokens[0]]) < TOLERANCE


@slow
def test_an_adapter_of_the_text_class_answers_about_pictures_and_the_reverse(scene, tmp_path):
    whole = Oracle(scene.base)
    model = AutoModelForCausalLM.from_config(whole.model.config.text_config)
    model.model.load_state_dict(whole.inner.language_model.state_dict())
    model.save_pretrained(text := tmp_path / "text")
    of_text = tiny.save_adapter(tmp_path / "of-text", text, target_modules=["q_proj", "up_proj"])
    local = scene.local()
    ids, images, _ = prepare(scene.base, scene.chats[0])
    answer = local.generate(ids, local.load(of_text), images=images, logit_bias=NO_PLACEHOLDERS)
    assert scene.error(scene.chats[0], answer, None) > 20 * TOLERANCE
    merged = tiny.Oracle(text, of_text).model.merge_and_unload()
    whole.inner.language_model.load_state_dict(merged.model.state_dict())
    assert scene.error(scene.chats[0], answer, None, whole) < TOLERANCE

    local = Local(text)
    answer = scene.submit(local, scene.chats[1], "all")
    local.run()
    assert scene.error(scene.chats[1], answer, "all") < TOLERANCE


@slow
def test_gemma_3s_tower_has_either_spelling_in_checkpoints_and_adapters(scenes, tmp_path):
    scene = scenes("gemma3")

    def respelt(folder, name):
        copy = shutil.copytree(folder, tmp_path / folder.name)
        old, new = "vision_tower.", "vision_tower.vision_model."
        tensors = load_file(copy / name)
        if any(new in key for key in tensors):
            old, new = new, old
        save_file({key.replace(old, new): value for key, value in tensors.items()}, copy / name)
        return copy

    local = Local(respelt(scene.base, "model.safetensors"))
    adapter = respelt(scene.path("tower"), "adapter_model.safetensors")
    assert local.load(adapter) == local.load(scene.path("tower"))
    answer = scene.submit(local, scene.chats[0], "tower")
    local.run()
    assert scene.error(scene.chats[0], answer, "tower") < TOLERANCE


@slow
def test_a_fully_trained_projector_is_refused_by_name(scene, tmp_path):
    projector = "multi_modal_projector" if scene.variant == "gemma3" else "embed_vision"
    language = targets(scene.variant, "language")
    path = save_adapter(tmp_path, scene.base, language, modules_to_save=[projector])
    file = path / "adapter_model.safetensors"
    save_file({key: value + 0.1 for key, value in load_file(file).items()}, file)
    with pytest.raises(AdapterError, match=projector):
        scene.local().load(path)


@slow
@pytest.mark.parametrize(("variant", "form"), [("gemma3", "gptq-4"), ("gemma4-e", "awq")])
def test_a_quantized_text_model_takes_pictures(scenes, variant, form, tmp_path):
    scene = scenes(variant)
    quantized, plain = quantize_model(scene.base, tmp_path, form)
    assert any("qweight" in key for key in load_file(quantized / "model.safetensors"))
    local = Local(quantized)
    answer = scene.submit(local, scene.chats[0], "all")
    local.run()
    assert scene.error(scene.chats[0], answer, None, Oracle(plain, scene.path("all"))) < TOLERANCE


@slow
def test_it_runs_on_random_weights(scene):
    local = scene.local(load_format="dummy")
    answer = scene.submit(local, scene.chats[0], "tower")
    local.run()
    assert answer.outputs[-1].finish == "length" and answer.logprobs.isfinite().all()


@slow
def test_on_the_triton_kernels_in_the_interpreter(scenes, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("with a GPU, kernels are compiled, and the next test runs them")
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    monkeypatch.setattr("manylora.runner.startup.make_backend", backend)
    scene = scenes("gemma3")
    local = scene.local()
    answer = scene.submit(local, chat := ask(CAT), max_tokens=1)
    local.run()
    assert scene.error(chat, answer, None) < TOLERANCE


def check_bfloat16(scene, device):
    """Our error is at most twice that of transformers and PEFT in the same dtype."""
    peft = cache(lambda name: Oracle(scene.base, name and scene.path(name), torch.bfloat16, device))
    ours, theirs = [], []
    for inputs, name, result in scene.run_all(device=device, dtype="bfloat16"):
        exact = scene.oracle(name)
        ids = torch.tensor([[*each.top] for each in result.logprobs])
        wanted, found = (one.distributions(inputs, result.token_ids) for one in (exact, peft(name)))
        ours.append(exact.errors(inputs, result))
        theirs.append((wanted - found).gather(1, ids))
    assert torch.cat(ours).norm() <= 2 * torch.cat(theirs).norm()


@slow
def test_in_bfloat16_on_a_cpu(scenes):
    check_bfloat16(scenes("gemma4-e"), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_on_a_gpu_in_float32_and_bfloat16(variant, tmp_path):
    scene = Scene(tmp_path, variant, head_dim=72)
    scene.check_all(device="cuda")
    check_bfloat16(scene, "cuda")
