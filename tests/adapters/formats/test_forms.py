"""Plain LoRA as PEFT saves it either gives PEFT's answers, or is refused by name."""

import pytest
import torch
from safetensors.torch import load_file

from manylora.adapters.formats.peft import read_adapter
from manylora.models.registry import read_model
from manylora.spec.errors import AdapterError
from tests.adapters.folding import folded
from tests.support.tiny import Oracle, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = list(range(3, 300, 13))
TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]
SAVED_HEAD = "base_model.model.lm_head.base_layer.weight"


SERVED = {
    "all-linear": ({}, {"lora_alpha": 20}),
    "rank 1": ({}, {"r": 1}),
    "rank 17": ({}, {"r": 17, "lora_alpha": 8.5}),
    "rank above the width": ({}, {"r": 256}),
    "k and up": ({}, {"target_modules": ["k_proj", "mlp.up_proj"]}),
    "regex targets": ({}, {"target_modules": r".*\.0\.self_attn\.[qv]_proj"}),
    "one layer": ({}, {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "rsLoRA everywhere": (
        {},
        {"r": 64, "lora_alpha": 16, "use_rslora": True, "target_modules": ["o_proj", *ENDS]},
    ),
    "patterns": (
        {},
        {"rank_pattern": {"layers.1.self_attn.q_proj": 32}, "alpha_pattern": {"v_proj": 24}},
    ),
    "regex patterns": (
        {},
        {
            "use_rslora": True,
            "rank_pattern": {r"^model\.layers\.0\..*": 2, "proj": 3, "up_proj": 5},
            "alpha_pattern": {"^q_proj": 1, r"\d+.mlp.(gate|down)_proj": 2, "down_proj": 30},
        },
    ),
    "fused modules": ({"family": "phi3"}, {"alpha_pattern": {"qkv_proj": 16}}),
    "tied head": (TIED, {"target_modules": ["lm_head"]}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied both": (TIED, {"target_modules": ENDS}),
    "tied by PEFT": (TIED, {"target_modules": ENDS, "ensure_weight_tying": True}),
    "biases of a base with none": ({}, {"bias": "all"}),
    "modules_to_save that match nothing": ({}, {"modules_to_save": ["classifier"]}),
    "gaussian": ({}, {"init_lora_weights": "gaussian"}),
    "orthogonal": ({}, {"init_lora_weights": "orthogonal"}),
}


@pytest.mark.parametrize(("model", "config"), SERVED.values(), ids=SERVED)
def test_matches_peft(bases, tmp_path, model, config):
    base = bases(**model)
    folder = save_adapter(tmp_path, base.folder, **config)
    expected = Oracle(base.folder, folder).distributions(TOKENS)
    got = folded(base.folder, base.read(folder)).distributions(TOKENS)
    assert (got - expected).abs().max() < 1e-4
    assert (Oracle(base.folder).distributions(TOKENS) - expected).abs().max() > 0.05


@pytest.fixture(scope="module")
def head(llama, tmp_path_factory):
    folder = save_adapter(tmp_path_factory.mktemp("head"), llama.folder, target_modules=["lm_head"])
    assert SAVED_HEAD in load_file(folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("held", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("widened", [False, True])
def test_saved_base_in_the_trainers_type_is_a_copy(llama, head, edit, held, widened):
    saved = llama.weight("lm_head").to(held)
    folder = edit(lambda t: t | {SAVED_HEAD: saved.float() if widened else saved}, head)
    assert llama.read(folder).digest == llama.read(head).digest


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16])
def test_saved_base_that_differs_in_one_value_keeps_that_row(llama, head, edit, held):
    saved = llama.weight("lm_head").to(held, copy=True)
    saved[-1, -1] *= 1.02
    folder = edit(lambda t: t | {SAVED_HEAD: saved}, head)
    rows = llama.read(folder).rows["lm_head"]
    assert rows.ids.tolist() == [299] and torch.equal(rows.values, saved[-1:].float())
    with_dummies = read_adapter(str(folder), read_model(llama.folder), "float32", lambda *_: None)
    assert with_dummies.digest == llama.read(head).digest


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"hidden_size": 32}, "down_proj.lora_B in layer 0 is 64 x 8, but .* gives 32 outputs"),
        ({"intermediate_size": 96}, "down_proj.lora_A in layer 0 is 8 x 112, but .* takes 96"),
        ({"num_hidden_layers": 1}, "layers.1.* fits no module"),
        ({"family": "phi3"}, "gate_proj.* fits no module"),
    ],
)
def test_wrong_base_is_refused_with_the_right_ones_name(bases, edit, model, message):
    with pytest.raises(AdapterError, match=f"{message}.*trained on org/right"):
        bases(**model).read(edit(base_model_name_or_path="org/right"))
