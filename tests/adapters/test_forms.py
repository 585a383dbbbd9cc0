"""What PEFT saves either gives PEFT's answers, or is refused by name."""

import pytest
import torch
from safetensors.torch import load_file

from manylora.adapters.peft import read_adapter
from manylora.spec.errors import AdapterError
from manylora.spec.model import read_model
from tests.support.tiny import Oracle, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = list(range(3, 300, 13))
TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]
SAVED_HEAD = "base_model.model.lm_head.base_layer.weight"


def by_hand(base, adapter):
    """The base's answers, with each term added just as `Lora` defines it."""
    oracle = Oracle(base.folder)
    for path, lora in adapter.modules.items():

        def add(module, inputs, output, lora=lora):
            x = inputs[0]
            low = x @ lora.a.T if x.is_floating_point() else lora.a.T[x]
            return output + lora.scale * low @ lora.b

        oracle.model.get_submodule(path).register_forward_hook(add)
    return oracle.distributions(TOKENS)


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
    assert (by_hand(base, base.read(folder)) - expected).abs().max() < 1e-4
    assert (Oracle(base.folder).distributions(TOKENS) - expected).abs().max() > 0.05


REFUSED = [
    ({"use_dora": True}, "use_dora.*DoRA.*merge_and_unload"),
    ({"lora_bias": True}, "lora_bias"),
    ({"bias": "lora_only"}, "k_proj.base_layer.bias.*trained bias"),
    ({"bias": "all", "target_modules": ["o_proj"]}, "k_proj.bias.*trained bias"),
    ({"modules_to_save": ["lm_head"]}, "lm_head.*modules_to_save"),
    ({"modules_to_save": ["embed_tokens"]}, "embed_tokens.*modules_to_save"),
    ({"modules_to_save": ["norm"]}, "norm.*modules_to_save"),
    ({"trainable_token_indices": [0]}, "trainable_token_indices"),
    ({"alora_invocation_tokens": [5, 6]}, "alora_invocation_tokens"),
    ({"init_lora_weights": "pissa"}, "pissa.*path_initial_model_for_weight_conversion"),
    ({"init_lora_weights": "olora"}, "olora.*path_initial_model_for_weight_conversion"),
]


@pytest.mark.parametrize(("config", "message"), REFUSED)
def test_other_forms_are_refused_by_name(bases, tmp_path, config, message):
    base = bases("qwen2")
    folder = save_adapter(tmp_path, base.folder, **config)
    with pytest.raises(AdapterError, match=message):
        base.read(folder)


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
def test_saved_base_that_differs_in_one_value_is_refused(llama, head, edit, held):
    saved = llama.weight("lm_head").to(held, copy=True)
    saved[-1, -1] *= 1.02
    folder = edit(lambda t: t | {SAVED_HEAD: saved}, head)
    with pytest.raises(AdapterError, match=r"lm_head\.base_layer\.weight' differs"):
        llama.read(folder)
    with_dummies = read_adapter(str(folder), read_model(llama.folder), "float32", lambda _: None)
    assert with_dummies.digest == llama.read(head).digest


def test_saved_embeddings_that_are_no_target_are_compared_too(llama, plain, edit):
    key, saved = "base_model.model.model.embed_tokens.weight", llama.weight("model.embed_tokens")
    assert llama.read(edit(lambda t: t | {key: saved})).digest == llama.read(plain).digest
    with pytest.raises(AdapterError, match="differs"):
        llama.read(edit(lambda t: t | {key: -saved}))


@pytest.mark.parametrize("target", ENDS)
def test_resized_vocabulary_is_refused(llama, bases, tmp_path, edit, target):
    larger = bases(vocab_size=303)
    folder = save_adapter(tmp_path / "a", larger.folder, target_modules=[target])
    with pytest.raises(AdapterError, match=r"303.*300.*resized"):
        llama.read(folder)
    saved = {"base_model.model.lm_head.weight": larger.weight("lm_head")}
    with pytest.raises(AdapterError, match=r"303 x 64.*300 x 64.*resized"):
        llama.read(edit(lambda t: t | saved))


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
