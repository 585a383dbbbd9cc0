from types import SimpleNamespace

import pytest
import torch

from manylora.adapters.formats.peft import read_adapter
from manylora.checkpoint.files import Checkpoint
from manylora.models.registry import read_model
from tests.support.tiny import Oracle, save_adapter, save_model


@pytest.fixture(autouse=True)
def one_thread():
    """On models this small more threads only spin, which is slow on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """One model, with adapters "a" and "b" of one size, and a far larger and a smaller one."""
    folder = tmp_path_factory.mktemp("tiny")
    base = save_model(folder / "base")
    forms = {"a": {}, "b": {}, "wide": {"r": 64}, "q": {"r": 4, "target_modules": ["q_proj"]}}
    paths = {
        name: save_adapter(folder / name, base, seed, **form)
        for seed, (name, form) in enumerate(forms.items())
    }
    model, weights = read_model(base), Checkpoint.of(read_model(base), base).module_weight
    return SimpleNamespace(
        base=base,
        adapters={
            name: read_adapter(str(path), model, "float32", base_weight=weights)
            for name, path in paths.items()
        },
        oracles={name: Oracle(base, path) for name, path in (paths | {None: None}).items()},
    )
