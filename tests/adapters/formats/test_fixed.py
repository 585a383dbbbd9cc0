"""Saved parameters that adapters cannot replace load only if they are the checkpoint's."""

import pytest
import torch
from safetensors.torch import load_file

from manylora.adapters.formats.config import read_config
from manylora.adapters.formats.peft import convert
from manylora.adapters.formats.saved import SavedAdapter
from manylora.adapters.report import report
from manylora.checkpoint.files import Checkpoint
from manylora.models.registry import read_model
from manylora.spec.errors import AdapterError
from tests.support.experts import PREFIX, WEIGHTS
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import save_family


@pytest.mark.parametrize(
    ("family", "parameter"),
    [
        ("granitemoehybrid", "conv1d.bias"),
        ("nemotron_h", "A_log"),
        ("lfm2", "conv.conv.weight"),
        ("qwen3_next", "experts.gate_up_proj"),
        ("gpt_oss", "experts.down_proj"),
        ("gemma4_text", "layer_scalar"),
    ],
)
def test_a_whole_state_dict_loads_unless_a_fixed_parameter_differs(tmp_path, family, parameter):
    base = save_family(tmp_path, family)
    folder = save_adapter(tmp_path / "a", base, target_modules=["q_proj"])
    config = read_config(folder / "adapter_config.json")
    model = read_model(base)
    lora = load_file(folder / WEIGHTS)
    whole = lora | {PREFIX + key: value for key, value in Oracle(base).model.state_dict().items()}

    def read(tensors):
        return convert(config, tensors, model, "float32", Checkpoint.of(model, base).module_weight)

    assert read(whole).digest == read(lora).digest
    assert (
        "parameters such as"
        in dict(report(SavedAdapter(config, whole, model), [], "float32"))["Loads"]
    )

    key = next(key for key in whole if key.endswith(parameter))
    changed = whole[key].clone()
    changed.view(-1)[-1] += 0.5
    with pytest.raises(
        AdapterError, match=rf"{parameter}' (differs|would replace).* Merge"
    ) as error:
        read(whole | {key: changed})
    assert "remove it" not in str(error.value)
    with pytest.raises(AdapterError, match="neither a LoRA tensor nor a parameter"):
        read(lora | {f"{PREFIX}model.layers.0.steps": torch.ones(1)})
