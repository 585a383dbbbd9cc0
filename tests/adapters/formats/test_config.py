import json

import pytest

from manylora.adapters.formats import patterns
from manylora.adapters.formats.config import MAX_CONFIG_BYTES, parse_config, read_config
from manylora.spec.errors import AdapterError

LORA = {"peft_type": "LORA"}
PATH = "model.layers.10.self_attn.q_proj"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(tmp_path, encoding):
    text = json.dumps(LORA | {"r": 64, "lora_alpha": 16, "use_rslora": True}, indent=2)
    (path := tmp_path / "config").write_text(text, encoding, newline="\r\n")
    assert read_config(path).ranks_and_scales([PATH]) == {PATH: (64, 2.0)}


def test_only_unknown_fields_are_logged(llama, plain, edit, caplog):
    digest = llama.read(plain).digest
    assert not caplog.records
    assert llama.read(edit(next_years_field={"on": True})).digest == digest
    assert "next_years_field" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"peft_type": "LORA",', "not valid JSON.*line 1"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "no peft_type"),
        (json.dumps(LORA).encode() + b" " * MAX_CONFIG_BYTES, "limit of 1.0 MiB"),
    ],
    ids=["empty", "cut", "deep", "list", "no type", "large"],
)
def test_bad_files(tmp_path, content, message):
    (path := tmp_path / "config").write_bytes(content)
    with pytest.raises(AdapterError, match=message):
        read_config(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "QUESTION_ANS"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("kasa_config", {"beta": 0.1}),
        ("arrow_config", {"top_k": 2}),
        *(("init_lora_weights", x) for x in ("pissa_niter_4", "corda", "loftq", "new")),
        *(("r", x) for x in (0, "8", None, True, 10**400)),
        *(("lora_alpha", x) for x in (float("nan"), float("inf"), "16", None)),
        ("use_rslora", "false"),
        ("trainable_token_indices", [-1]),
        ("rank_pattern", {"q_proj": 0}),
        ("alpha_pattern", ["q_proj"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_name_the_field(field, value):
    with pytest.raises(AdapterError, match=rf"\b{field}\b"):
        parse_config(LORA | {field: value})


def test_the_first_matching_pattern_wins():
    keys = {"proj": 1, r"layers\.\d{2}\..*": 2, PATH: 3}
    assert patterns.look_up("rank_pattern", keys, [PATH, "lm_head"]) == {PATH: 2}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("*q_proj", "not a regular expression"),
        (r"(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)(.*)\3\4\5\6\7\8\9\d\d\d", "too costly"),
        ("(a{999}){999}", "too costly"),
        ("(" * 16 + "a" + ")+" * 16, "too costly"),
        ("(" * 2000 + ")" * 2000, "too costly"),
    ],
    ids=["broken", "backtracking", "counted repeats", "nested repeats", "deep"],
)
def test_costly_or_broken_patterns(monkeypatch, key, message):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    with pytest.raises(AdapterError, match=message):
        parse_config(LORA | {"alpha_pattern": {key: 1}}).ranks_and_scales([PATH])
