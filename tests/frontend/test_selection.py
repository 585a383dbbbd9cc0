"""What a request may ask of `LLM`: mixes, activated LoRA, pushed weights and new tokens."""

import json
import shutil

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from tokenizers import AddedToken
from transformers import AutoTokenizer

from manylora import LLM, AdapterError, AdapterNotFoundError, RequestError, Sampling
from tests.support.text import save_tokenizer
from tests.support.tiny import Oracle, save_adapter, save_model
from tests.support.zoo import save_special_forms

GREEDY = Sampling(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
PROMPT = [1, 20, 21, 22, 23]
INVOCATION = [7, 8]
HELLO = [{"role": "user", "content": "hello"}]
NEW = 300  # the first id past the base's


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("selection")
    base, loras = save_tokenizer(save_model(root / "base")), root / "loras"
    save_adapter(loras / "a", base, seed=1)
    save_adapter(loras / "b", base, seed=2, r=3, target_modules=["v_proj", "down_proj"])
    save_adapter(loras / "dora", base, seed=3, use_dora=True)
    save_adapter(loras / "activated", base, seed=4, alora_invocation_tokens=INVOCATION)
    shutil.copytree(loras / "a", loras / "twin")
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="</s>")
    tokenizer.save_pretrained(shutil.copytree(loras / "b", loras / "padded"))
    worded = shutil.copytree(loras / "b", loras / "worded")
    (worded / "chat_template.jinja").write_text("the {{ messages[0].content }}")

    grown = save_special_forms(root, base, ["new tokens"])["new tokens"].rename(loras / "grown")
    added = [*(f"<spare{i}>" for i in range(NEW - len(tokenizer))), "<go>", "<end>"]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}<go>"
    tokenizer.save_pretrained(grown)
    (grown / "generation_config.json").write_text(json.dumps({"eos_token_id": NEW + 1}))
    return root


@pytest.fixture(scope="module")
def llm(files):
    with LLM(files / "base", lora_dir=files / "loras", device="cpu", pool_size="8MiB") as llm:
        yield llm


def one(llm, adapter, prompt=PROMPT, sampling=GREEDY):
    return llm.generate(prompt, sampling, adapter=adapter)[0]


def scores(result):
    return [at.logprob for at in result.logprobs]


def error(result, oracle):
    expected = oracle.score(result.prompt_token_ids + result.token_ids)[-len(result.token_ids) :]
    return (expected - torch.tensor(scores(result))).abs().max()


def test_a_mix_is_the_weighted_sum_that_peft_makes(llm, files):
    oracle = Oracle(files / "base", files / "loras/a")
    result = one(llm, {"a": 0.7, "b": -1.5})
    assert error(result, oracle) > 0.02
    oracle.model.load_adapter(files / "loras/b", "b")
    oracle.model.add_weighted_adapter(["default", "b"], [0.7, -1.5], "mix", "cat")
    oracle.model.set_adapter("mix")
    assert error(result, oracle) < 1e-3
    assert result.adapter == {"a": 0.7, "b": -1.5}


def test_equal_mixes_have_one_digest_and_one_answer(llm):
    groups = [
        [None, {}, {"a": 0}, {"a": 1, "twin": -1}],
        ["a", {"a": 1}, {"a": 0.25, "twin": 0.75}, {"a": 1, "dora": 0}],
        [{"a": 0.5}],
        [{"a": 0.5, "b": 2}, {"b": 2, "a": 0.5}],
        [{"a": 2, "b": 0.5}],
    ]
    firsts = []
    for group in groups:
        first, *rest = llm.generate([PROMPT] * len(group), GREEDY, adapter=group)
        firsts.append(first)
        for other in rest:
            assert other.adapter_digest == first.adapter_digest
            assert scores(other) == pytest.approx(scores(first), abs=1e-4)
    assert firsts[0].adapter_digest is None
    assert len({first.adapter_digest for first in firsts}) == len(groups)
    assert len({round(scores(first)[0], 3) for first in firsts}) == len(groups)


def test_a_tokenizer_that_a_trainer_saved_again_may_be_in_a_mix(llm):
    assert one(llm, {"a": 1, "padded": 2}).token_ids == one(llm, {"a": 1, "b": 2}).token_ids


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        ({"a": 1, "dora": 1}, '"dora" cannot be in a mix.*more than low-rank'),
        ({"activated": 1}, '"activated" cannot be in a mix.*activated LoRA'),
        ({"a": 1, "worded": 1}, '"worded" cannot be in a mix.*chat template'),
        ({"a": float("nan")}, "nan"),
        ({"a": -101}, "from -100 to 100"),
        ({"a": True}, "True"),
        ({"a": "1"}, "'1'"),
        ({1: 1}, "maps names"),
        (dict.fromkeys("abcdefghi", 1), "at most 8"),
    ],
)
def test_mixes_that_do_not_add_up(llm, mix, cause):
    with pytest.raises(RequestError, match=cause):
        one(llm, mix)


def test_an_unknown_member_is_not_found_even_at_weight_0(llm):
    with pytest.raises(AdapterNotFoundError, match="absent"):
        one(llm, {"a": 1, "absent": 0})


@pytest.mark.parametrize(
    "prompt", [[7, 8, 20, 21], [1, 7, 8, 20, 21, 22, 7, 7, 8, 23], [1, 20, 21, 22, 7, 8]]
)
def test_an_activated_lora_applies_from_its_last_invocation(llm, files, prompt):
    result = one(llm, "activated", prompt)
    assert error(result, Oracle(files / "base", files / "loras/activated")) < 1e-3
    assert error(result, Oracle(files / "base")) > 0.02
    assert result.adapter_digest


def test_without_its_invocation_the_base_answers_and_the_digest_says_so(llm):
    prompt = [1, 17, 8, 7, 88, 8, 7]
    result = one(llm, "activated", prompt)
    assert scores(result) == pytest.approx(scores(one(llm, None, prompt)), abs=1e-4)
    assert result.adapter_digest is None


def test_new_tokens_are_read_written_and_end_an_answer(llm):
    [result] = llm.chat(HELLO, Sampling(max_tokens=2, logit_bias={NEW: 100}), adapter="grown")
    assert (result.prompt_token_ids[-1], result.token_ids) == (NEW, [NEW, NEW])
    assert result.text == "<go><go>"
    ended = one(llm, "grown", sampling=Sampling(logit_bias={NEW + 1: 100}))
    assert (ended.token_ids, ended.finish_reason) == ([NEW + 1], "stop")
    with pytest.raises(RequestError, match="from 0 to 302"):
        one(llm, "grown", [1, NEW + 3])


@pytest.mark.parametrize("other", [None, "a", {"a": 1, "b": 1}])
def test_others_neither_receive_nor_emit_new_tokens(llm, other):
    for sampling in (Sampling(logit_bias={NEW: 1}), Sampling(stop_token_ids=[NEW])):
        with pytest.raises(RequestError, match="outside the vocabulary"):
            one(llm, other, sampling=sampling)
    with pytest.raises(RequestError, match="outside the vocabulary"):
        one(llm, other, [1, NEW])
    flat = Sampling(temperature=50, n=32, max_tokens=24, ignore_eos=True, seed=0)
    results = llm.generate(["<go>"] * 2, flat, adapter=["grown", other])
    own, others = (
        max(max(r.prompt_token_ids + r.token_ids) for r in half)
        for half in (results[:32], results[32:])
    )
    assert others < NEW <= own


def test_a_broken_tokenizer_is_refused_at_load_and_the_old_version_stays(llm, files, tmp_path):
    digest = llm.load_adapter("kept", files / "loras/a")
    broken = shutil.copytree(files / "loras/b", tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    with pytest.raises(AdapterError, match=r'"kept".*tokenizer'):
        llm.load_adapter("kept", broken)
    assert one(llm, "kept").adapter_digest == digest


def test_every_way_to_give_weights_makes_the_same_adapter(llm, files):
    folder = files / "loras/a"
    model = Oracle(files / "base", folder).model
    digest = llm.load_adapter("pushed", folder)
    assert digest == llm.load_adapter("pushed", model)
    tensors, config = get_peft_model_state_dict(model), model.peft_config["default"]
    assert digest == llm.load_adapter("pushed", tensors, config=config)
    fields = json.loads((folder / "adapter_config.json").read_text())
    saved = load_file(folder / "adapter_model.safetensors")
    assert digest == llm.load_adapter("pushed", saved, config=fields)
    assert one(llm, "pushed").adapter_digest == digest


@pytest.mark.parametrize(
    "form", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}]
)
def test_a_peft_model_is_pushed_as_it_would_be_saved(llm, files, tmp_path, form):
    folder = save_adapter(tmp_path, files / "base", **{"target_modules": ["q_proj"]} | form)
    model = PeftModel.from_pretrained(Oracle(files / "base").model, folder, "other")
    assert llm.load_adapter("pushed", model) == llm.load_adapter("pushed", folder)


def test_a_stream_ends_on_its_version_while_the_trainer_goes_on(llm, files):
    oracle = Oracle(files / "base", files / "loras/a")
    long = Sampling(temperature=0, max_tokens=300, ignore_eos=True)
    expected = one(llm, "a", sampling=long)
    old = llm.load_adapter("live", oracle.model)
    stream = llm.stream(PROMPT, long, adapter="live")
    deltas = [next(stream)]
    for name, parameter in oracle.model.named_parameters():
        if "lora_B" in name:
            parameter.data.neg_()
    new = llm.load_adapter("live", oracle.model)
    later = one(llm, "live")
    deltas += stream
    assert [token for delta in deltas for token in delta.token_ids] == expected.token_ids
    assert {delta.adapter_digest for delta in deltas} == {old}
    assert later.adapter_digest == new != old
    assert error(later, oracle) < 1e-3


@pytest.mark.parametrize(
    ("source", "config", "cause"),
    [
        ({"x": torch.ones(1)}, None, "need config="),
        ({"x": [1.0]}, {}, "not the name of a tensor"),
        (7, None, "not int"),
        ("folder", {}, "its own config"),
    ],
)
def test_wrong_sources(llm, source, config, cause):
    with pytest.raises(AdapterError, match=cause):
        llm.load_adapter("wrong", source, config=config)


def test_pushed_weights_outlive_the_process_in_a_state_directory(files, tmp_path):
    def start():
        return LLM(files / "base", state_dir=tmp_path, device="cpu", pool_size="8MiB")

    with start() as llm:
        llm.load_adapter("pushed", Oracle(files / "base", files / "loras/a").model)
        before = one(llm, "pushed")
    with start() as llm:
        assert one(llm, "pushed") == before
