"""`/tokenize` and `/detokenize`."""

import shutil

import pytest
from transformers import AutoTokenizer

TEXT = "in the night é"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def theirs(tiny):
    return AutoTokenizer.from_pretrained(tiny.files / "base")


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_there_and_back(tiny, theirs, prefix):
    ids = theirs.encode(TEXT)
    names = theirs.convert_ids_to_tokens(ids)
    expected = {"tokens": ids, "count": len(ids), "token_strs": names, "max_model_len": 4096}
    asked = {"prompt": TEXT, "model": "a", "return_token_strs": True}
    assert tiny.fetch(f"{prefix}/tokenize", asked) == (200, expected)
    _, back = tiny.fetch(f"{prefix}/detokenize", {"tokens": ids})
    assert back == {"prompt": theirs.decode(ids), "text": TEXT}


def test_lists(tiny, theirs):
    texts = [TEXT, "", "x" * 5000]  # the last is longer than the context
    ids = [theirs.encode(text, add_special_tokens=False) for text in texts]
    _, reply = tiny.fetch("/tokenize", {"prompt": texts, "add_special_tokens": False})
    assert (reply["tokens"], reply["count"]) == (ids, [*map(len, ids)])
    assert tiny.fetch("/detokenize", {"tokens": ids})[1] == {"prompt": texts, "text": texts}
    for skip, text in (True, ""), (False, "<s>"):
        _, reply = tiny.fetch("/detokenize", {"tokens": [1], "skip_special_tokens": skip})
        assert reply == {"prompt": text, "text": text}


def test_a_chat_goes_through_its_adapters_template(tiny, theirs, tmp_path):
    variables = {"preamble": "so "}
    _, reply = tiny.fetch("/tokenize", {"messages": HELLO, "chat_template_kwargs": variables})
    made = theirs.apply_chat_template(HELLO, add_generation_prompt=True, **variables)
    assert reply["tokens"] == made["input_ids"]
    folder = shutil.copytree(tiny.files / "a", tmp_path / "own")
    template = "{{ messages[0].content }} {{ tools[0].function.name if tools }}"
    (folder / "chat_template.jinja").write_text(template)
    tiny.background.run(tiny.frontend.load("own", folder))
    tools = [{"type": "function", "function": {"name": "f"}}]
    _, reply = tiny.fetch("/tokenize", {"model": "own", "messages": HELLO, "tools": tools})
    tiny.background.run(tiny.frontend.unload("own"))
    assert reply["tokens"] == theirs.encode("hello f", add_special_tokens=False)


def test_lorax_gets_spans(tiny, theirs):
    _, reply = tiny.fetch("/tokenize", {"inputs": "é the"})
    assert [token["id"] for token in reply] == theirs.encode("é the")
    assert reply[0] == {"id": 1, "text": "", "start": 0, "stop": 0}
    assert reply[-1] | {"id": 0} == {"id": 0, "text": " the", "start": 1, "stop": 5}
    status, reply = tiny.fetch("/tokenize", {"inputs": 1})
    assert (status, reply["error_type"]) == (422, "validation")


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "give one of"),
        ("/tokenize", {"prompt": "x", "inputs": "x"}, 400, "give one of"),
        ("/tokenize", {"prompt": "x", "model": "absent"}, 404, "absent"),
        ("/tokenize", {"prompt": ["x"] * 3000}, 400, "--max-prompts"),
        ("/tokenize", {"messages": []}, 400, "at least one message"),
        ("/tokenize", {"messages": HELLO, "chat_template": "x"}, 400, "chat_template"),
        ("/detokenize", {"tokens": [1, [2]]}, 400, "mixes"),
        *(("/detokenize", {"tokens": [i]}, 400, "vocabulary") for i in (-1, 300, 2**63)),
    ],
)
def test_refusals(tiny, path, body, status, cause):
    found, reply = tiny.fetch(path, body)
    assert (found, cause in reply["message"]) == (status, True), reply
