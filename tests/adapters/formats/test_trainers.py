"""What other trainers save is the PEFT adapter with the same update, or is refused by name.

Each test rewrites an adapter that PEFT saved into the trainer's form, as that trainer's source
describes it. Equal digests mean equal weights and scales.
"""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from manylora.adapters.formats.config import parse_config
from manylora.adapters.formats.peft import convert
from manylora.models.registry import read_model
from manylora.spec.errors import AdapterError
from tests.adapters.conftest import Base
from tests.support.experts import PREFIX, WEIGHTS
from tests.support.tiny import save_adapter
from tests.support.zoo import save_expert_forms, save_family

LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 40}
MLX = {"fine_tune_type": "lora", "lora_parameters": {"rank": 2, "dropout": 0.0, "scale": 20.0}}
EXPERTS, COUNT = f"{PREFIX}model.layers.1.mlp.experts", 6
HEAD = {"target_modules": ["q_proj", "lm_head"], "embeddings": False}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Base(save_family(tmp_path_factory.mktemp("qwen"), "qwen3_moe"))


def load(base, fields, tensors):
    return convert(parse_config(fields), tensors, read_model(base.folder), "float32", base.weight)


def renamed(tensors, old, new):
    return {key.replace(old, new): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("tied", "name"),
    [
        (False, "model.unembed_tokens"),
        (True, "model.unembed_tokens"),
        (True, "model.language_model.unembed_tokens"),
        (True, "model.embed_tokens"),  # as tinker-cookbook exports it
    ],
)
def test_tinkers_head(bases, edit, tmp_path, tied, name):
    base = bases(tie_word_embeddings=True) if tied else bases()
    peft = save_adapter(tmp_path / "peft", base.folder, **HEAD)
    tinker = base.read(edit(lambda t: renamed(t, "lm_head", name), peft))
    assert "lm_head" in tinker.modules and tinker.digest == base.read(peft).digest
    with pytest.raises(AdapterError, match="name one tensor"):
        base.read(edit(lambda t: t | renamed(load_file(peft / WEIGHTS), "lm_head", name), peft))


def batched_experts(base, shared):
    """3-D factors by projection and side, and the same update with a module for each expert."""
    model = read_model(base.folder)
    hidden, width = model.hidden, model.experts.intermediate
    shapes = {
        "gate_proj": (width, hidden),
        "up_proj": (width, hidden),
        "down_proj": (hidden, width),
    }
    batched, apart = {}, {}
    for module, (outputs, inputs) in shapes.items():
        for side, shape in (("A", (2, inputs)), ("B", (outputs, 2))):
            factor = torch.randn(1 if (module, side) in shared else COUNT, *shape)
            batched[module, side] = factor
            for expert in range(COUNT):
                key = f"{EXPERTS}.{expert}.{module}.lora_{side}.weight"
                apart[key] = factor[expert % len(factor)]
    return batched, load(base, LORA, apart)


def test_tinkers_experts(qwen):
    shared = {("gate_proj", "A"), ("up_proj", "A"), ("down_proj", "B")}
    batched, expected = batched_experts(qwen, shared)
    names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    tensors = {f"{EXPERTS}.{names[m]}.lora_{side}.weight": x for (m, side), x in batched.items()}
    assert load(qwen, LORA, tensors).digest == expected.digest

    key = f"{EXPERTS}.w1.lora_B.weight"
    for wrong, cause in [
        (tensors[key][:4], "this model has 6 experts"),
        (tensors[key][:1], "this model has 6 experts"),
        (tensors[key][:0], "this model has 6 experts"),
        (tensors[key][0], "fits no module"),
        (tensors[key][:, :5], "gives .* outputs"),
        (tensors[key][..., :1], "rank 2"),
    ]:
        with pytest.raises(AdapterError, match=cause):
            load(qwen, LORA, tensors | {key: wrong})


def as_mlx(tensors):
    names = {
        "lora_A.weight": "lora_a",
        "lora_B.weight": "lora_b",
        "lora_embedding_A": "lora_a",
        "lora_embedding_B": "lora_b",
        "lora_magnitude_vector": "m",
    }
    tensors = renamed(tensors, PREFIX, "")
    for old, new in names.items():
        tensors = renamed(tensors, old, new)
    return {key: tensor.t().contiguous() for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("saved", "fields"),
    [
        ({}, {}),
        ({}, {"peft_type": "LORA", "rank": 2, "scale": 20.0}),  # as Unsloth adds them
        ({"use_dora": True}, {"fine_tune_type": "dora"}),
        ({"target_modules": ["embed_tokens", "lm_head"], "embeddings": False}, {}),
    ],
    ids=["lora", "unsloth", "dora", "ends"],
)
def test_mlx(llama, tmp_path, caplog, saved, fields):
    peft = save_adapter(tmp_path / "peft", llama.folder, r=2, lora_alpha=40, **saved)
    save_file(as_mlx(load_file(peft / WEIGHTS)), tmp_path / "adapters.safetensors")
    config = MLX | {"model": "org/base", "iters": 1000, "num_layers": 16} | fields
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert llama.read(tmp_path).digest == llama.read(peft).digest
    assert "unknown fields" not in caplog.text


def test_mlxs_experts(qwen):
    batched, expected = batched_experts(qwen, shared=())
    owner = "model.layers.1.mlp.switch_mlp"
    tensors = {f"{owner}.{m}.lora_{side.lower()}": x for (m, side), x in batched.items()}
    assert load(qwen, MLX, tensors).digest == expected.digest


def test_unsloths_older_order_of_stacked_experts(qwen, edit, tmp_path):
    def grouped(tensors, among="lora_B"):
        for key, b in tensors.items():
            if among in key:
                tensors[key] = b.view(len(b), -1, COUNT).transpose(1, 2).flatten(1).contiguous()
        return tensors

    def detail(**layouts):
        parameters = {name: {"lora_B_layout": layout} for name, layout in layouts.items()}
        return {"unsloth_fused_expert_lora": {"parameters": parameters}}

    [peft] = save_expert_forms(tmp_path, qwen.folder, ["stacked"]).values()
    stamp = {"unsloth_fixed": True}
    each_its_own = detail(gate_up_proj="grouped_by_expert", down_proj="rank_major")
    for folder in (
        edit(grouped, peft, auto_mapping=stamp, lora_B_layout="grouped_by_expert"),
        edit(source=peft, auto_mapping=stamp, lora_B_layout="rank_major"),
        edit(source=peft, lora_B_layout="rank_major", **detail(gate_up_proj=None, down_proj=None)),
        edit(lambda t: grouped(t, "base_layer.lora_B"), peft, auto_mapping=stamp | each_its_own),
    ):
        assert qwen.read(folder).digest == qwen.read(peft).digest
    with pytest.raises(AdapterError, match=r'Unsloth .* Add "lora_B_layout"'):
        qwen.read(edit(source=peft, auto_mapping=stamp))
    with pytest.raises(AdapterError, match=r"'mixed'.*save_pretrained_merged"):
        qwen.read(edit(source=peft, **detail(down_proj="mixed")))


@pytest.mark.parametrize(
    "fields",
    [{}, {"auto_mapping": {"unsloth_fixed": True}}, {"swift_type": "LORA", "use_qa_lora": False}],
    ids=["torchtune", "unsloth", "ms-swift"],
)
def test_configs_for_pefts_tensors(llama, plain, fields):
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"], "peft_type": "LORA"} | fields
    assert load(llama, config, load_file(plain / WEIGHTS)).digest == llama.read(plain).digest


def test_tufts_second_copy_of_each_tensor(llama, plain, edit):
    def with_aliases(tensors, factor=1):
        aliases = renamed(tensors, "model.layers.", "model.language_model.layers.")
        return tensors | {key: factor * tensor for key, tensor in aliases.items()}

    assert llama.read(edit(with_aliases)).digest == llama.read(plain).digest
    with pytest.raises(AdapterError, match="name one tensor"):
        llama.read(edit(lambda t: with_aliases(t, 2)))


@pytest.mark.parametrize(
    ("fields", "key", "cause"),
    [
        (LORA, "layers.0.attn.q_proj.lora_a.weight", "torchtune.*tune_to_peft_adapter_weights"),
        (LORA, "model.layers.0.mlp.up_proj.lora_a", "MLX's format, but the config is PEFT's"),
        (LORA | {"swift_type": "LORA", "use_merged_linear": True}, "", "ms-swift.*merged_linear"),
        ({"swift_type": "ADAPTER"}, "", "ms-swift.*'ADAPTER'"),
        (LORA | {"lora_B_layout": 3}, "", "lora_B_layout"),
        ({"fine_tune_type": "full", "lora_parameters": None}, "", "MLX.*mlx_lm.fuse"),
        ({"lora_parameters": {"rank": 8, "alpha": 16, "scale": 10}}, "", "MLX.*Remove alpha"),
        ({"lora_parameters": {"rank": 8}}, "", "MLX.*scale"),
        ({"lora_parameters": {"rank": 0, "scale": 1}}, "", "MLX.*rank"),
        (MLX | {"unsloth_mlx_lora_module_scales": {"a": 1}}, "", "adapter_format='peft'"),
        (MLX, "model.norm.weight", "MLX.*mlx_lm.fuse"),
        (MLX, "model.embed_tokens.lora_a", "MLX.*tied.*mlx_lm.fuse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_single_meaning_is_refused_by_name(bases, fields, key, cause):
    with pytest.raises(AdapterError, match=cause):
        load(bases(tie_word_embeddings=True), fields, {key: torch.ones(2, 64)})


def test_an_alpha_of_zero_is_served_as_in_peft_with_a_warning(caplog):
    assert parse_config(LORA | {"lora_alpha": 0}).lora_alpha == 0
    assert "lora_train_meta.json" in caplog.text
