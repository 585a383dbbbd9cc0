"""Embeddings, classes and scores over HTTP, against PEFT."""

import base64
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import torch
from torch.nn.functional import cosine_similarity, normalize
from transformers import AutoTokenizer

from manylora.server.api.pooling import calls
from tests.support.deadlines import TIMEOUT
from tests.support.heads import (
    HeadOracle,
    assert_close,
    describe_modules,
    save_with_head,
    write_json,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
TEXTS = ["in the night", "the train is late. " * 6]  # the second takes two steps
HELLO = [{"role": "user", "content": "hi"}]
FORMS = {
    "topic": ("SEQ_CLS", 3),
    "reward": ("SEQ_CLS", 1),
    "tags": ("TOKEN_CLS", 4),
    "search": ("FEATURE_EXTRACTION", 2),
}


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    """These adapters, on the shared server for as long as this module runs."""
    files, base = tmp_path_factory.mktemp("heads"), tiny.files / "base"
    oracles = {"tiny": HeadOracle(base)}
    for seed, (name, (task, labels)) in enumerate(FORMS.items()):
        folder = save_with_head(files / name, base, task, labels, seed, target_modules=["v_proj"])
        oracles[name] = HeadOracle(base, folder, labels)
    write_json(files / "topic/config.json", {"id2label": {"0": "art", "1": "law", "2": "sport"}})
    dense = describe_modules(
        files / "search",
        "Dense",
        "Normalize",
        model={"prompts": {"query": "find: "}},
        transformer={"max_seq_length": 150},
    )
    for name in FORMS:
        tiny.background.run(tiny.frontend.load(name, files / name))
    tokenizer = AutoTokenizer.from_pretrained(base)

    def expected(name, *texts):
        values = oracles[name](tokenizer(*texts)["input_ids"])
        if name == "search":
            values = torch.tanh(dense["linear.weight"] @ values.mean(0) + dense["linear.bias"])
        return values

    def post(path, **body):
        status, reply = tiny.fetch(path, body)
        assert status == 200, reply
        return reply

    yield SimpleNamespace(
        files=files, oracles=oracles, tokenizer=tokenizer, expected=expected, post=post
    )
    for name in FORMS:
        tiny.background.run(tiny.frontend.unload(name))


def test_the_openai_client_embeds_with_the_base_and_with_an_adapter(tiny, heads):
    create = tiny.client.embeddings.create  # which asks for base64
    reply = create(model="tiny", input=TEXTS)
    for text, item in zip(TEXTS, reply.data, strict=True):
        assert_close(item.embedding, normalize(heads.expected("tiny", text)[-1], dim=0))
    tokens = sum(map(len, heads.tokenizer(TEXTS)["input_ids"]))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        "tiny",
        tokens,
        tokens,
    )

    whole = heads.expected("search", "find: " + TEXTS[1])
    options = {"model": "search", "input": TEXTS[1], "extra_body": {"prompt_name": "query"}}
    assert_close(
        create(**options, encoding_format="float").data[0].embedding, normalize(whole, dim=0)
    )
    assert_close(create(**options, dimensions=5).data[0].embedding, normalize(whole[:5], dim=0))


def test_base64_in_half_precision_and_without_normalizing(heads):
    fields = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    reply = heads.post("/v1/embeddings", model="search", input="a", use_activation=False, **fields)
    values = np.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), ">f2")
    assert values.tolist() == pytest.approx(heads.expected("search", "a").tolist(), abs=2**-11)


def test_classify_gives_labels_and_takes_its_prefix_from_the_cache(heads):
    for _ in range(2):
        reply = heads.post("/classify", model="topic", input=TEXTS)
        for index, (text, item) in enumerate(zip(TEXTS, reply["data"], strict=True)):
            probs = heads.expected("topic", text).softmax(0)
            assert_close(item.pop("probs"), probs)
            label = ["art", "law", "sport"][probs.argmax()]
            assert item == {"index": index, "label": label, "num_classes": 3}
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


def test_a_reward_for_a_conversation(heads):
    chat = [*HELLO, {"role": "assistant", "content": "on the train"}]
    logit = heads.oracles["reward"](heads.tokenizer.apply_chat_template(chat)["input_ids"])
    [item] = heads.post("/classify", model="reward", messages=chat)["data"]
    assert_close(item["probs"], logit.sigmoid())
    reply = heads.post("/pooling", model="reward", input=[chat, HELLO], use_activation=False)
    assert_close(reply["data"][0]["data"], logit)


def test_pooling_gives_a_vector_for_each_token(heads):
    [item] = heads.post("/pooling", model="tags", input=TEXTS[1])["data"]
    assert_close(item["data"], heads.expected("tags", TEXTS[1]).softmax(1))
    [item] = heads.post("/pooling", input=TEXTS[1], task="token_embed")["data"]
    assert_close(item["data"], normalize(heads.expected("tiny", TEXTS[1])))


def test_scores_of_a_cross_encoder_and_of_embeddings(heads):
    query = heads.expected("search", "find: night")
    expected = {
        "reward": [heads.expected("reward", "night", text).sigmoid()[0] for text in TEXTS],
        "search": [cosine_similarity(query, heads.expected("search", text), 0) for text in TEXTS],
    }
    for model, scores in expected.items():
        for texts in ({"text_1": "night"}, {"queries": ["night"] * 2}):
            data = heads.post("/score", model=model, documents=TEXTS, **texts)["data"]
            assert_close([item["score"] for item in data], torch.stack(scores))
        best = int(scores[1] > scores[0])
        reply = heads.post("/v1/rerank", model=model, query="night", documents=TEXTS, top_n=1)
        [result] = reply["results"]
        assert (result["index"], result["document"]["text"]) == (best, TEXTS[best])
        assert_close(result["relevance_score"], scores[best])


def test_truncating_keeps_the_tokens_that_close_a_conversation(heads):
    chat = [{"role": "user", "content": TEXTS[1]}]
    ids = heads.tokenizer.apply_chat_template(chat)["input_ids"]
    body = {"messages": chat, "truncate_prompt_tokens": 20, "use_activation": False}
    [item] = heads.post("/classify", model="topic", **body)["data"]
    assert_close(item["probs"], heads.oracles["topic"]([*ids[:19], heads.tokenizer.eos_token_id]))


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        ("/v1/completions", {"model": "topic", "prompt": "a"}, "model", "Use /classify"),
        ("/v1/chat/completions", {"model": "search", "messages": HELLO}, "model", "/v1/embeddings"),
        ("/v1/completions", {"adapters": {"topic": 1}, "prompt": "a"}, "adapters", "in a mix"),
        ("/classify", {"model": "a", "input": "a"}, "model", "Use /v1/chat/completions"),
        ("/classify", {"input": "a"}, "model", "the base model cannot classify"),
        ("/classify", {"model": "tags", "input": "a"}, "model", "Use /pooling"),
        ("/v1/embeddings", {"model": "topic", "input": "a"}, "model", "Use /classify"),
        ("/score", {"model": "topic", "text_1": "a", "text_2": "a"}, "model", "has 3"),
        ("/v1/embeddings", {}, "input", "either input or messages"),
        ("/v1/embeddings", {"input": []}, "input", "empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input", "prompt 1: the input is empty"),
        ("/v1/embeddings", {"input": [[]]}, "input", "empty"),
        ("/v1/embeddings", {"input": [5, "a"]}, "input", "mixes"),
        ("/v1/embeddings", {"input": [[5, *HELLO]]}, "input", "mixes"),
        ("/v1/embeddings", {"messages": [HELLO * 9] * 2000}, "messages", "18000 messages in all"),
        ("/v1/embeddings", {"input": [300]}, "input", "outside the vocabulary"),
        ("/v1/embeddings", {"input": [5] * 4097}, "input", "maximum context length is 4096"),
        ("/v1/embeddings", {"input": [5] * 4097}, "input", "set truncate_prompt_tokens"),
        ("/v1/embeddings", {"model": "search", "input": [5] * 4097}, "input", "length is 150"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "input has 2049 entries"),
        ("/v1/embeddings", {"model": "search", "input": [5] * 151}, "input", "max_seq_length"),
        ("/v1/embeddings", {"model": "search", "input": "a", "dimensions": 25}, "dimensions", "24"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "x"}, "prompt_name", "'query'"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize", "use_activation"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type", "prompt_name"),
        ("/classify", {"model": "topic", "input": "a", "dimensions": 2}, "dimensions", "route"),
        ("/score", {"queries": ["a"] * 2, "documents": ["a"] * 3}, "documents", "one for each"),
        ("/score", {"queries": "a", "text_1": "a", "items": "a"}, "queries", "give one of"),
        ("/rerank", {"query": "", "documents": ["a"]}, "query", "empty"),
        ("/rerank", {"query": "a", "documents": ["a"] * 2049}, "documents", "--max-prompts"),
        ("/rerank", {"query": "a", "documents": "a", "instruction": "x"}, "instruction", "route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(tiny, heads, path, body, param, message):
    status, reply = tiny.fetch(path, body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert message in reply["error"]["message"]


def test_a_reply_that_would_be_too_large_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(calls, "MAX_VALUES", 3 * 64)
    body = {"task": "token_embed", "input": [5, 6, 7]}
    assert tiny.fetch("/pooling", body)[0] == 200
    status, reply = tiny.fetch("/pooling", body | {"input": [5, 6, 7, 8]})
    assert status == 400 and "256 numbers" in reply["error"]["message"]


def test_requests_are_counted_and_logged_and_kinds_are_listed(tiny, heads, caplog):
    with tiny.listen() as server, caplog.at_level(logging.INFO, "manylora"):
        reply = server.fetch("/classify", {"model": "topic", "input": [[5, 6], [7]]})[1]
        cards = {card["id"]: card for card in server.fetch("/v1/adapters")[1]["data"]}
    assert reply["adapter_digest"] == cards["topic"]["digest"]
    traffic = cards["topic"]["traffic"]
    counts = [traffic[name] for name in ("requests", "prompt_tokens", "running", "waiting")]
    assert counts == [2, 3, 0, 0]
    assert f"id='{reply['id']}' adapters=['topic'] prompt_tokens=3" in caplog.text
    kinds = [cards[name]["kind"] for name in ("a", *FORMS)]
    assert kinds == ["generate", "classify", "classify", "token_classify", "embed"]


def test_an_upload_replaces_a_classifier_by_an_embedding(tiny, heads):
    folder = heads.files / "search"
    names = {"adapter_config.json": "config", "adapter_model.safetensors": "weights"}
    found = [str(path.relative_to(folder)) for path in folder.rglob("*.*") if path.suffix != ".md"]
    parts = {names.get(name, name): (folder / name).read_bytes() for name in found}
    tiny.background.run(tiny.frontend.load("changing", heads.files / "topic"))
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        card = session.put(f"{tiny.url}/v1/adapters/changing", files=parts, timeout=TIMEOUT).json()
    reply = heads.post("/pooling", model="changing", input="a")
    tiny.background.run(tiny.frontend.unload("changing"))
    assert card["digest"] == tiny.frontend.registry.get("search").digest
    assert_close(reply["data"][0]["data"], normalize(heads.expected("search", "a"), dim=0))
