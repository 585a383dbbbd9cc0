"""Registries that open on directories, with a stand-in for the engine."""

from contextlib import closing

import pytest

from manylora.adapters.formats.config import parse_config
from manylora.adapters.formats.peft import convert
from manylora.adapters.registry.registry import Registry
from manylora.models.registry import read_model
from tests.support.registry import Store


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def reads():
    return []


@pytest.fixture
def opened(llama, store, reads):
    def open_registry(dtype="float32", **directories):
        def read(source):
            reads.append(source)
            return llama.read(source, dtype)

        def from_tensors(config, tensors):
            model = read_model(llama.folder)
            return convert(parse_config(config), tensors, model, dtype, llama.weight)

        store.digests.clear()
        store.pins.clear()
        return closing(Registry(store, read, from_tensors, ["base"], **directories))

    return open_registry
