"""Whole chats with images, against transformers and PEFT."""

from functools import cache

import pytest
import torch

from manylora import LLM, AdapterError, RequestError, Sampling
from tests.support.checks import TOLERANCE
from tests.support.vision import (
    FAMILIES,
    IMAGE,
    REFERENCE_HAS_VIDEOS,
    TARGETS,
    VIDEO,
    Oracle,
    Processor,
    ask,
    picture,
    save_adapter,
    save_model,
    saved,
)

GREEDY = Sampling(
    temperature=0, max_tokens=4, ignore_eos=True, logprobs=8, logit_bias={IMAGE: -99, VIDEO: -99}
)
CAT, DOG = picture(60, 45), picture(60, 45, 1)


class Scene:
    """Steps of 23 tokens end inside every larger image."""

    def __init__(self, folder, family, tower=None, **settings):
        self.base = save_model(folder / "base", family, **tower or {})
        forms = {name: {"targets": targets} for name, targets in TARGETS.items()}
        forms["tower 2"] = {"targets": TARGETS["tower"]}
        forms["all-linear"] = {"targets": "all-linear"}
        forms["dora"] = {"targets": TARGETS["all"], "use_dora": True}
        self.paths = {
            name: save_adapter(folder / name, self.base, seed=seed, **form)
            for seed, (name, form) in enumerate(forms.items())
        }
        self.processor = Processor(self.base)
        self.recurrent = family.startswith("qwen3_5")
        self.oracle = cache(lambda name: Oracle(self.base, self.paths.get(name)))
        usual = {"device": "cpu", "dtype": "float32", "max_num_batched_tokens": 23}
        self.llm = LLM(self.base, self.paths, pool_size=2**25, **usual | settings)
        self.chats = [ask("what is", CAT, "?"), ask("in the night"), ask(DOG, picture(9, 70), DOG)]
        if family != "idefics3" and REFERENCE_HAS_VIDEOS:
            frames = [picture(40, 18, i) for i in range(5)]
            self.chats.append(ask(CAT, "and", {"type": "video", "video": frames, "fps": 0.5}, "so"))
            self.chats.append(ask(frames))

    def error(self, chat, result, name):
        inputs = self.processor(chat)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        return self.oracle(name).errors(inputs, result).max()

    def answer(self, chat, name=None):
        [result] = self.llm.chat(chat, GREEDY, adapter=name)
        assert self.error(chat, result, name) < TOLERANCE
        return result

    def run_all(self):
        cases = [(chat, name) for chat in self.chats for name in (*self.paths, None)]
        chats, names = zip(*cases, strict=True)
        return zip(chats, names, self.llm.chat(chats, GREEDY, adapter=names), strict=True)

    def check_all(self):
        for chat, name, result in self.run_all():
            assert self.error(chat, result, name) < TOLERANCE, name
            if name and chat is self.chats[0]:
                assert self.error(chat, result, None) > 20 * TOLERANCE, name


SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in ("qwen3_vl_moe", "qwen3_5_moe")]


@pytest.fixture(scope="module", params=[*FAMILIES, "qwen3_vl", *SLOW])
def scene(request, tmp_path_factory):
    made = Scene(tmp_path_factory.mktemp("scene"), request.param)
    with made.llm:
        yield made


def test_a_mixed_batch_matches_peft(scene):
    scene.check_all()


def test_features_and_prefixes_are_cached_by_image_and_adapter(scene):
    bird = picture(60, 45, 2)
    for name in ("tower", None, "tower 2", "projector"):
        assert scene.answer(ask("a", bird, "b"), name).cached_tokens == 0
        again = scene.answer(ask("a", bird, "b"), name)
        uncached = 32 if scene.recurrent else 16  # a snapshot is taken some way before the end
        assert again.cached_tokens >= len(again.prompt_token_ids) - uncached
        scene.answer(ask("other words first", bird), name)  # only the features are there


def test_images_of_one_size_share_only_the_text_before_them(scene):
    words = "so many words come before the picture"
    if scene.recurrent:  # a state is kept only once two prompts have parted there
        scene.answer(ask(words, picture(60, 45, 5), "b"))
    first, second = (scene.answer(ask(words, picture(60, 45, seed), "b")) for seed in (3, 4))
    assert first.prompt_token_ids == second.prompt_token_ids
    assert 16 <= second.cached_tokens <= second.prompt_token_ids.index(IMAGE)


def test_frames_at_another_rate_share_no_prefix(scene):
    if not scene.chats[3:]:
        pytest.skip("there are no videos to compare")
    frames = [picture(40, 18, seed) for seed in range(10, 18)]
    for fps in (2, 0.25):
        scene.answer(ask({"type": "video", "video": frames, "fps": fps}, "what happens?"))


def test_a_mix_is_the_weighted_sum_in_the_tower_too(scene):
    chat, weights = scene.chats[0], {"tower": 0.5, "all": -1.0}
    [result] = scene.llm.chat(chat, GREEDY, adapter=weights)
    oracle = Oracle(scene.base, scene.paths["all"])
    oracle.model.load_adapter(scene.paths["tower"], "tower")
    oracle.model.base_model.set_adapter(["default", "tower"])
    for module in oracle.model.modules():
        for name in scaling if isinstance(scaling := getattr(module, "scaling", 0), dict) else ():
            scaling[name] *= weights.get(name, weights["all"])
    assert oracle.errors(scene.processor(chat), result).max() < TOLERANCE


def test_bad_images_and_typed_placeholders_affect_their_own_request(scene):
    running = scene.llm.stream(scene.chats[0], GREEDY, adapter="all")
    tokens = next(running).token_ids
    for parts in ([CAT, "<image>"], [saved(CAT)[:300]]):
        with pytest.raises(RequestError):
            scene.llm.chat(ask(*parts), GREEDY)
    [typed] = scene.llm.chat(ask("an <image> of"), GREEDY)  # without images it is a plain token
    inputs = {"input_ids": torch.tensor([typed.prompt_token_ids])}
    assert IMAGE in typed.prompt_token_ids
    assert scene.oracle(None).errors(inputs, typed).max() < TOLERANCE
    tokens += [token for delta in running for token in delta.token_ids]
    assert tokens == scene.answer(scene.chats[0], "all").token_ids


def test_an_adapter_on_a_convolution_is_refused_by_name(scene, tmp_path):
    save_adapter(tmp_path, scene.base, r".*(patch_embed\.proj|patch_embedding)")
    with pytest.raises(AdapterError, match="patch_embed"):
        scene.llm.load_adapter("convolution", tmp_path)


@pytest.mark.parametrize(
    ("family", "heads"),
    [
        ("qwen2_5_vl", 3),
        *(pytest.param(family, 3, marks=pytest.mark.slow) for family in FAMILIES[1:]),
        *(pytest.param(family, n, marks=pytest.mark.slow) for family in FAMILIES for n in (1, 2)),
        *(pytest.param(family, 3, marks=pytest.mark.slow) for family in ("qwen3_vl", "qwen3_5")),
    ],
)
def test_two_ranks_match_peft_whatever_the_towers_heads(tmp_path, family, heads):
    scene = Scene(tmp_path, family, {"heads": heads}, tp=2)
    with scene.llm:
        scene.check_all()


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl", "qwen3_5"])
def test_on_a_gpu_in_float32_and_bfloat16(tmp_path, family):
    settings = {"tower": {"head_dim": 80}, "device": "cuda", "max_num_batched_tokens": 64}
    scene = Scene(tmp_path, family, **settings)
    with scene.llm:
        scene.check_all()
    scene, ours, theirs = Scene(tmp_path, family, dtype="bfloat16", **settings), [], []
    with scene.llm:
        for chat, name, result in scene.run_all():
            inputs, exact = scene.processor(chat), scene.oracle(name)
            peft = Oracle(scene.base, scene.paths.get(name), torch.bfloat16, "cuda")
            ids = torch.tensor([[*each.top] for each in result.logprobs])
            wanted, found = (one.distributions(inputs, result.token_ids) for one in (exact, peft))
            ours.append(exact.errors(inputs, result))
            theirs.append((wanted - found).gather(1, ids))
    assert torch.cat(ours).norm() <= 2 * torch.cat(theirs).norm()
