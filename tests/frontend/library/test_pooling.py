"""`LLM.embed` and `LLM.classify`, against PEFT and against sentence-transformers itself."""

import shutil

import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from manylora import LLM, RequestError
from tests.support.heads import (
    HeadOracle,
    assert_close,
    describe_modules,
    make_peft_with_head,
    save_with_head,
)
from tests.support.text import save_tokenizer
from tests.support.tiny import save_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]
TEXTS = ["in the night", "a", "the train is late, and the night is long. " * 2]
PROMPTS = {"query": "a question, which is to be answered: ", "document": "passage: "}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("base"), pad_token_id=2))


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, device="cpu", max_num_batched_tokens=23, pool_size="8MiB") as llm:
        yield llm


def test_a_live_classifier_brings_its_labels_and_its_pad_token(llm, base):
    model = make_peft_with_head(base, "SEQ_CLS", 3)
    model.config.id2label = dict(enumerate(["bad", "fair", "good"]))
    model.config.pad_token_id = 9
    llm.load_adapter("live", model)
    inputs = [[5, 6, 7, 9, 9], [5, 6, 7, 2]]
    for ids, result in zip(inputs, llm.classify(inputs, adapter="live"), strict=True):
        logits = model(input_ids=torch.tensor([ids])).logits[0].detach()
        assert_close(result.probs, logits.softmax(0))
        assert (
            result.label
            == result.labels[logits.argmax()]
            == ["bad", "fair", "good"][logits.argmax()]
        )


def test_each_input_has_its_own_adapter_and_form(llm, base, tmp_path):
    forms = {
        "reward": ("SEQ_CLS", 1, {"use_dora": True}),
        "tags": ("TOKEN_CLS", 4, {"target_modules": ["q_proj", "embed_tokens"]}),
        "new token": ("SEQ_CLS", 2, {"added": 1, "modules_to_save": ["embed_tokens"]}),
    }
    oracles = {}
    for name, (task, labels, config) in forms.items():
        folder = save_with_head(tmp_path / name, base, task, labels, **config)
        llm.load_adapter(name, folder)
        oracles[name] = HeadOracle(base, folder, labels, config.get("added", 0))
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "on"}]
    inputs = [chat, ("in the", "night"), "the train", [5, 300, 6]]
    names = ["reward", "reward", "tags", "new token"]
    results = llm.classify(inputs, adapter=names, use_activation=False)
    tokenizer = AutoTokenizer.from_pretrained(base)
    expected_ids = [
        tokenizer.apply_chat_template(chat)["input_ids"],  # which end in the pad token
        tokenizer("in the", "night")["input_ids"],
        tokenizer("the train")["input_ids"],
        [5, 300, 6],
    ]
    for name, ids, result in zip(names, expected_ids, results, strict=True):
        assert (result.adapter, result.prompt_token_ids) == (name, ids)
        assert_close(result.probs, oracles[name](ids))
    assert len(results[2].label) == len(expected_ids[2])
    with pytest.raises(RequestError, match=r"cannot generate text.*LLM\.classify"):
        llm.generate("a", adapter="reward")


@pytest.mark.parametrize(
    "arguments",
    [{"dimensions": 0}, {"dimensions": "8"}, {"normalize": 1}, {"truncate_prompt_tokens": "1"}],
    ids=str,
)
def test_wrong_arguments(llm, arguments):
    with pytest.raises(RequestError, match=next(iter(arguments))):
        llm.embed("a", **arguments)


def test_a_base_that_is_an_embedding_model_pools_as_its_files_say(base, tmp_path):
    """It is saved without an LM head. An adapter that has no such files pools in the same way."""
    tied = save_model(tmp_path / "tied", tie_word_embeddings=True)
    folder = save_tokenizer(tmp_path / "model")
    HeadOracle(tied).model.save_pretrained(folder)
    shutil.copy(tied / "config.json", folder)  # which names the class with the LM head
    describe_modules(folder, pooling={"pooling_mode": "mean"})
    adapter = save_with_head(tmp_path / "adapter", folder, "FEATURE_EXTRACTION")
    with LLM(folder, {"a": adapter}, device="cpu", pool_size="8MiB") as llm:
        results = llm.embed([TEXTS[0]] * 2, adapter=[None, "a"])
    for result, path in zip(results, (None, adapter), strict=True):
        assert_close(result.embedding, HeadOracle(folder, path)(result.prompt_token_ids).mean(0))


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers", reason="`make test-full` installs it")


@pytest.fixture(scope="module")
def plain_base(base, tmp_path_factory):
    """Without a chat template, and with a tokenizer that ends each text with </s>."""
    folder = shutil.copytree(base, tmp_path_factory.mktemp("plain") / "base")
    tokenizer = AutoTokenizer.from_pretrained(folder, add_bos_token=True, add_eos_token=True)
    tokenizer.chat_template = None
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def with_random_lora(model, task, **config):
    model.tokenizer.pad_token = "</s>"
    model.add_adapter(LoraConfig(task_type=task, target_modules=["q_proj", "up_proj"], **config))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.2)
    return model.eval()


@pytest.mark.parametrize(
    ("mode", "include_prompt", "more", "as_chat"),
    [
        ("lasttoken", True, ["Normalize"], False),
        ("mean", False, ["Dense", "Normalize"], False),
        ("weightedmean", False, [], False),
        ("mean_sqrt_len_tokens", True, ["Dense"], False),
        ("max", False, ["Normalize"], False),
        ("cls", False, [], False),
        ("lasttoken", True, ["Normalize"], True),
        ("mean", False, [], True),
    ],
)
def test_a_folder_that_sentence_transformers_saved(
    llm, library, base, plain_base, tmp_path, mode, include_prompt, more, as_chat
):
    from sentence_transformers.sentence_transformer import modules

    made = {"Dense": modules.Dense(64, 24), "Normalize": modules.Normalize()}
    chain = [
        modules.Transformer(str(base if as_chat else plain_base), max_seq_length=90),
        modules.Pooling(64, mode, include_prompt),
        *(made[name] for name in more),
    ]
    model = library.SentenceTransformer(
        modules=chain, prompts=PROMPTS, default_prompt_name="document", device="cpu"
    )
    with_random_lora(model, "FEATURE_EXTRACTION").save(str(tmp_path), create_model_card=False)
    llm.load_adapter("st", tmp_path)
    for name in (None, "query", "query"):
        results = llm.embed(TEXTS, adapter="st", prompt_name=name, truncate_prompt_tokens=-1)
        assert_close([each.embedding for each in results], model.encode(TEXTS, prompt_name=name))
    assert len(results[2].prompt_token_ids) == 90
    pools_all = mode != "lasttoken" and (include_prompt or as_chat)
    assert (results[2].cached_tokens == 0) == pools_all
    with pytest.raises(RequestError, match="max_seq_length is 90"):
        llm.embed(TEXTS[2], adapter="st", prompt_name="query")


def test_a_cross_encoder_that_sentence_transformers_saved(llm, library, plain_base, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Transformer

    transformer = Transformer(str(plain_base), transformer_task="sequence-classification")
    model = library.CrossEncoder(modules=[transformer], device="cpu")
    with_random_lora(model, "SEQ_CLS", modules_to_save=["score"])
    model.save(str(tmp_path), create_model_card=False)
    llm.load_adapter("cross", tmp_path)
    pairs = [("the night", text) for text in TEXTS]
    results = llm.classify(pairs, adapter="cross")
    assert_close([each.probs[0] for each in results], model.predict(pairs))
