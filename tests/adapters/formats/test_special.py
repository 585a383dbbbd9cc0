"""Forms that hold more than low-rank terms: what is kept of them, and what is refused."""

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from manylora.adapters.canonical import decode, encode
from manylora.adapters.formats import dora, replaced, residual
from manylora.adapters.formats import text_files as text
from manylora.adapters.formats.peft import read_adapter
from manylora.frontend.base_model import Base
from manylora.frontend.library.trainer_weights import from_trainer
from manylora.models.registry import read_model
from manylora.spec.errors import AdapterError
from manylora.spec.model.names import EMBEDDING, HEAD
from manylora.spec.settings import Settings
from tests.adapters.folding import folded
from tests.support.tiny import WEIGHTS, Oracle, make_peft, save_adapter
from tests.support.zoo import ACTIVATED

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True}
ENDS = ["embed_tokens", "lm_head"]
Q = {"target_modules": ["q_proj"]}
PREFIX = "base_model.model."


def tokens(**by_module):
    return {"trainable_token_indices": by_module}


# The combinations that the engine's tests of each form do not reach.
MIXED = {
    "new tokens with saved ends": ({}, {"added": 3, "trainable_token_indices": [301, 4]}),
    "the same, tied": (TIED, {"added": 3, "trainable_token_indices": [301, 4]}),
    "tied, other tokens at each end": (TIED, tokens(embed_tokens=[4], lm_head=[5, 6])),
    "tied, the same tokens at each end": (TIED, tokens(embed_tokens=[4], lm_head=[4])),
    "tied, tokens of the head": (TIED, tokens(lm_head=[5])),
    "tied, tokens under LoRA on the head": (
        TIED,
        {"target_modules": ["lm_head"], "trainable_token_indices": [4]},
    ),
    "tied, resized, own head": (TIED, {"added": 3, "modules_to_save": ["lm_head"]}),
    "tied, resized, own embedding": (TIED, {"added": 3, "modules_to_save": ["embed_tokens"]}),
    "tied, resized, one end saved": (TIED, {"added": 3, "target_modules": ["lm_head"]}),
    "tied, a head that ties": (TIED, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    "tied, a saved embedding and an own head": (
        TIED,
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"], "retrained": [4]},
    ),
    "DoRA on retrained ends": ({}, {"target_modules": ENDS, "use_dora": True, "retrained": [200]}),
    "DoRA on smaller ends": ({}, {"target_modules": ENDS, "use_dora": True, "added": -20}),
    "both kinds of bias": (BIASED, {"bias": "all", "lora_bias": True, "lora_alpha": 3}),
    "PiSSA under DoRA": ({}, {"init_lora_weights": "pissa", "use_dora": True, "lora_alpha": 3}),
    "PiSSA on saved ends": (TIED, {"init_lora_weights": "pissa", "target_modules": ENDS}),
    "PiSSA on ends that were not saved": (
        {},
        {"init_lora_weights": "pissa", "target_modules": ENDS, "embeddings": False},
    ),
    "OLoRA with patterns": (
        {},
        {"init_lora_weights": "olora", "use_rslora": True, "rank_pattern": {"v_proj": 3}},
    ),
}


@pytest.mark.parametrize(("model", "config"), MIXED.values(), ids=MIXED)
def test_matches_peft(bases, tmp_path, monkeypatch, model, config):
    for module in (dora, replaced):
        monkeypatch.setattr(module, "PIECE_ROWS", 43)
    base = bases(**model)
    folder = save_adapter(tmp_path, base.folder, **Q | config)
    adapter = decode(encode(base.read(folder)))
    ids = [4, 5, 200, 6, (adapter.vocab or 300) - 2, 17]
    expected = Oracle(base.folder, folder).distributions(ids)
    assert (folded(base.folder, adapter).distributions(ids) - expected).abs().max() < 2e-4


REFUSED = [
    ({}, {"modules_to_save": ["mlp"]}, "down_proj.weight' differs.*merge_and_unload"),
    ({}, {"added": 3, "target_modules": ["lm_head"]}, "lacks new rows of embed_tokens"),
    ({}, {"added": 1, "embeddings": False, **tokens(embed_tokens=[300])}, "new rows of lm_head"),
    ({}, {"added": 277}, "577 tokens, but this model has 300 and room for 276"),
    (TIED, {"modules_to_save": ["lm_head"], **tokens(embed_tokens=[4])}, "head is tied"),
    (
        TIED,
        {"init_lora_weights": "olora", "target_modules": ["lm_head"], "embeddings": False},
        "tied or resized head.*path_initial_model",
    ),
    ({}, ACTIVATED | {"modules_to_save": ["norm"]}, "before its invocation"),
    ({}, ACTIVATED | {"init_lora_weights": "olora"}, "before its invocation"),
    ({}, {"alora_invocation_tokens": [300]}, "has 300, but this model has 300"),
]


@pytest.mark.parametrize(("model", "config", "message"), REFUSED)
def test_what_cannot_be_exact_is_refused(bases, tmp_path, model, config, message):
    base = bases(**model)
    with pytest.raises(AdapterError, match=message):
        base.read(save_adapter(tmp_path, base.folder, **Q | config))


@pytest.mark.parametrize(
    ("saved", "fields", "message"),
    [
        ({"use_dora": True}, {"use_dora": False}, "has a DoRA magnitude, and use_dora is false"),
        ({}, {"use_dora": True}, "has no DoRA magnitude"),
        ({"init_lora_weights": "pissa"}, {"lora_alpha": 0}, "PiSSA divides by lora_alpha"),
        ({"lora_bias": True}, {"lora_bias": False}, "lora_bias is false"),
        (tokens(lm_head=[4, 5]), tokens(), "0 different tokens of lm_head, but the file has 2"),
        (tokens(lm_head=[4, 5]), tokens(lm_head=[4, 4]), "1 different tokens"),
        ({}, tokens(lm_head=[4]), "the file has 0 rows"),
        ({"embeddings": True}, tokens(lm_head=[300]), "has 300, but the vocabulary"),
        ({"target_modules": ["embed_tokens"]}, ACTIVATED, "before its invocation"),
        ({}, ACTIVATED | {"task_type": None}, "only when task_type"),
    ],
)
def test_a_config_that_is_not_the_tensors(llama, edit, tmp_path, saved, fields, message):
    folder = save_adapter(tmp_path / "a", llama.folder, **Q | saved)
    with pytest.raises(AdapterError, match=message):
        llama.read(edit(source=folder, **fields))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"model.norm.weight": torch.ones(63)}, "is 63, where 64 is needed"),
        ({"model.norm.weight": torch.full((64,), torch.nan)}, "norm.weight holds NaN"),
        ({"lm_head.weight": torch.full((300, 64), 1e6)}, "lm_head.weight .* overflows float16"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(112)}, "nor a parameter of this model"),
        (
            {"lm_head.weight": torch.ones(301, 64), f"{EMBEDDING}.weight": torch.ones(302, 64)},
            "of 301 tokens, and .* of 302",
        ),
        (
            {"lm_head.weight": torch.ones(300, 64), f"{EMBEDDING}.weight": torch.zeros(300, 64)},
            "one matrix in this model",
        ),
    ],
)
def test_wrong_whole_tensors(bases, edit, extra, message):
    with pytest.raises(AdapterError, match=message):
        bases(**TIED).read(edit(lambda t: t | extra), "float16")


def test_what_equals_the_base_is_dropped(bases, edit):
    base = bases(**BIASED)
    everything = {PREFIX + k: v for k, v in load_file(base.folder / "model.safetensors").items()}
    rounded = {key: value.bfloat16() for key, value in everything.items()}
    assert base.read(edit(lambda t: t | rounded)).digest == base.read(edit()).digest


def test_tied_ends_are_stored_once_and_nothing_is_copied_to_send(bases, tmp_path):
    base = bases(**TIED, **BIASED)
    config = {"target_modules": [*ENDS, "q_proj"], "retrained": [9, 4], "added": 1, "bias": "all"}
    adapter = base.read(save_adapter(tmp_path, base.folder, **config), "bfloat16")
    rows = adapter.rows[HEAD]
    assert rows is adapter.rows[EMBEDDING] and rows.ids.tolist() == [4, 9, 300]
    assert (rows.ids.dtype, rows.values.dtype) == (torch.int32, torch.bfloat16)
    assert {shift.dtype for shift in adapter.shifts.values()} == {torch.float32}
    sent = torch.frombuffer(encode(adapter)[1], dtype=torch.uint8)
    assert sent.data_ptr() == min(tensor.data_ptr() for tensor in adapter.tensors())


def test_a_checkpoint_with_its_own_head_is_not_tied(bases, tmp_path):
    base = bases(**TIED, seed=1)
    weights = {k: v.clone() for k, v in load_file(base.folder / "model.safetensors").items()}
    weights["lm_head.weight"] = -weights[f"{EMBEDDING}.weight"]
    save_file(weights, base.folder / "model.safetensors", {"format": "pt"})
    folder = save_adapter(tmp_path, base.folder, target_modules=ENDS, retrained=[4])
    adapter = base.read(folder)
    assert [rows.ids.tolist() for rows in adapter.rows.values()] == [[4], [4]]
    assert not torch.equal(adapter.rows[HEAD].values, adapter.rows[EMBEDDING].values)

    # PiSSA has changed only that head, so it need not have been saved.
    config = {"init_lora_weights": "pissa", "target_modules": ["lm_head"], "embeddings": False}
    folder = save_adapter(tmp_path / "pissa", base.folder, **config)
    ids = [4, 5, 200, 6]
    expected = Oracle(base.folder, folder).distributions(ids)
    assert (folded(base.folder, base.read(folder)).distributions(ids) - expected).abs().max() < 2e-4
    assert (Oracle(base.folder, None).distributions(ids) - expected).abs().max() > 2e-2


@pytest.mark.parametrize("config", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_some_forms_need_real_weights(llama, tmp_path, config):
    folder = save_adapter(tmp_path, llama.folder, **Q | config)
    with pytest.raises(AdapterError, match="real weights"):
        read_adapter(str(folder), read_model(llama.folder), "float32", lambda *_: None)


def test_a_decomposition_is_made_once_for_each_weight_method_and_rank(tmp_path, monkeypatch):
    made, removed = [], residual._removed
    monkeypatch.setattr(residual, "_removed", lambda *given: made.append(1) or removed(*given))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    w = torch.randn(12, 9)
    cases = [(w, "pissa", 2), (w, "pissa", 3), (w, "olora", 2), (2 * w, "pissa", 2)]
    first = [residual._cached(*case) for case in cases]
    torch.testing.assert_close([residual._cached(*case) for case in cases], first, rtol=0, atol=0)
    assert len(made) == len(cases)
    for path in tmp_path.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1])
    torch.testing.assert_close(residual._cached(*cases[0]), first[0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, so nothing can be kept there
    torch.testing.assert_close(residual._cached(*cases[0]), first[0])


def test_text_files_are_collected_and_nothing_else(llama, edit, monkeypatch):
    folder = edit()
    for name in ("tokenization_mine.py", "optimizer.pt", "trainer_state.json"):
        (folder / name).write_text("x")
    assert llama.read(folder).digest == llama.read(edit()).digest
    (folder / "chat_template.jinja").write_text("{{ 1 }}")
    assert llama.read(folder).text == {"chat_template.jinja": b"{{ 1 }}"}
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 6)
    with pytest.raises(AdapterError, match="pass the limit of 6 B"):
        llama.read(folder)


def test_the_digest_covers_every_part(bases, edit, tmp_path):
    base = bases(**BIASED)
    config = {"use_dora": True, "bias": "lora_only", "modules_to_save": ["model.norm"]}
    folder = save_adapter(tmp_path / "a", base.folder, **Q | config | tokens(lm_head=[4]))
    versions = [folder, edit(source=folder, **tokens(lm_head=[5])), edit(), edit(**ACTIVATED)]
    for key in load_file(folder / WEIGHTS):
        versions.append(edit(lambda t, key=key: t | {key: t[key] + 1}, folder))
    versions += [edit(source=folder, init_lora_weights=name) for name in ("pissa", "olora")]
    for content in ("{}", "{ }"):
        versions.append(edit(source=folder))
        (versions[-1] / "tokenizer_config.json").write_text(content)
    assert len({base.read(version).digest for version in versions}) == len(versions)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_dora": True, "bias": "all", "modules_to_save": ["norm", "lm_head"]},
        {"lora_bias": True, "trainable_token_indices": [9, 4]},
    ],
)
def test_from_a_trainers_memory(bases, tmp_path, config):
    base = Base(Settings(model=str(bases(**TIED, **BIASED).folder)))
    base.fetch_weights()
    model = make_peft(base.folder, **config)
    model.save_pretrained(tmp_path)
    saved = base.read_adapter(str(tmp_path), "float32")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    fields = from_trainer(trained, model.peft_config["default"], base.spec.vocab).config
    for tensors in (get_peft_model_state_dict(model), model.state_dict(), trained):
        adapter = base.convert_adapter(fields, tensors, "float32")
        assert adapter.digest == saved.digest
    for parameter in trained.values():
        parameter.data.zero_()
    assert all(map(torch.equal, adapter.tensors(), saved.tensors()))
    with pytest.raises(AdapterError, match="not a named, dense tensor"):
        base.convert_adapter(fields, {k: v.to("meta") for k, v in trained.items()}, "float32")
