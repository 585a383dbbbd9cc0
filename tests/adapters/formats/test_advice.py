"""A refusal blames the base model only if that can be the cause."""

import pytest
import torch

from manylora.adapters.formats.config import parse_config
from manylora.adapters.formats.peft import convert
from manylora.frontend.base_model import Base
from manylora.models.registry import read_model
from manylora.spec.errors import AdapterError
from manylora.spec.settings import Settings

SERVED = "meta-llama/Llama-3.1-8B"


def pair(module="model.layers.0.self_attn.q_proj", a=(8, 64), b=(64, 8)):
    return {f"{module}.lora_A.weight": torch.ones(a), f"{module}.lora_B.weight": torch.ones(b)}


@pytest.fixture
def refusal(llama):
    def refuse(tensors, trained_on):
        config = parse_config({"peft_type": "LORA", "base_model_name_or_path": trained_on})
        with pytest.raises(AdapterError) as caught:
            convert(config, tensors, read_model(llama.folder), "float32", llama.weight, {}, SERVED)
        return str(caught.value)

    return refuse


OTHER_MODEL = [pair(a=(8, 32)), pair("model.layers.7.mlp.up_proj")]
OTHER_CAUSES = [
    pair("model.some_new_head"),
    pair(a=(64, 8), b=(8, 64)),  # transposed
    pair(a=(4, 64), b=(32, 4)) | {"v_head.weight": torch.ones(1, 64)},
    pair(b=(32, 4)),  # one rank's shard
    pair() | {"model.norm.weight": torch.ones(1, 64)},
    pair() | {"model.layers.0.mlp.up_proj.weight": torch.ones(112, 64)},
    pair() | {"lm_head.weight": torch.ones(900, 64)},
]


@pytest.mark.parametrize(
    "name",
    [
        SERVED,
        "/data/models/llama-3.1-8b/",
        "C:\\models\\Llama-3.1-8B",
        "unsloth/Meta-Llama-3.1-8B-unsloth-bnb-4bit",
        "/root/.cache/huggingface/hub/models--meta-llama--Llama-3.1-8B/snapshots/0a1b2c",
    ],
)
def test_the_served_model_is_never_advised(refusal, name):
    for tensors in OTHER_MODEL + OTHER_CAUSES:
        assert "instead" not in refusal(tensors, name)


def test_another_model_is_blamed_only_when_the_shapes_show_it(refusal):
    blame = "was trained on meta-llama/Llama-3.1-70B; serve that model instead"
    for tensors in OTHER_MODEL:
        assert blame in refusal(tensors, "meta-llama/Llama-3.1-70B")
    for tensors in OTHER_CAUSES:
        assert "was trained on" not in refusal(tensors, "meta-llama/Llama-3.1-70B")
    assert "Transpose both" in refusal(OTHER_CAUSES[1], None)


def test_the_frontend_says_which_model_it_serves(llama, edit):
    base = Base(Settings(model=str(llama.folder)))
    misfit = pair(a=(8, 32))
    folder = edit(lambda _: misfit, base_model_name_or_path=str(llama.folder))
    config = {"peft_type": "LORA", "base_model_name_or_path": str(llama.folder)}
    with pytest.raises(AdapterError, match="also the name of the served model"):
        base.read_adapter(str(folder), "float32")
    with pytest.raises(AdapterError, match="also the name of the served model"):
        base.convert_adapter(config, misfit, "float32")
