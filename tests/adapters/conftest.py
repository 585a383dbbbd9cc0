import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from safetensors.torch import load, save_file

from manylora.adapters.formats.peft import read_adapter
from manylora.checkpoint.files import Checkpoint
from manylora.models.registry import read_model
from tests.support.tiny import save_adapter, save_model


@dataclass
class Base:
    folder: Path

    def weight(self, path, kind="weight"):
        return Checkpoint.of(read_model(self.folder), self.folder).module_weight(path, kind)

    def read(self, source, dtype="float32"):
        return read_adapter(str(source), read_model(self.folder), dtype, self.weight)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """Tiny base models by their family and config, each saved once."""
    saved = {}

    def get(family="llama", **config):
        if (key := repr((family, config))) not in saved:
            saved[key] = Base(save_model(tmp_path_factory.mktemp("base"), family, **config))
        return saved[key]

    return get


@pytest.fixture(scope="session")
def llama(bases):
    return bases()


@pytest.fixture(scope="session")
def plain(llama, tmp_path_factory):
    """The folder of an all-linear adapter of rank 8. Do not change it."""
    return save_adapter(tmp_path_factory.mktemp("plain"), llama.folder)


@pytest.fixture
def edit(plain, tmp_path):
    """Copy an adapter, with other fields in its config or with its tensors through a function."""
    numbers = count()

    def copy(change=lambda tensors: tensors, source=plain, **fields):
        (folder := tmp_path / f"copy{next(numbers)}").mkdir()
        config = json.loads((source / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | fields, indent=2))
        tensors = load((source / "adapter_model.safetensors").read_bytes())
        save_file(change(tensors), folder / "adapter_model.safetensors")
        return folder

    return copy
