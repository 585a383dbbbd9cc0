"""The back ends are laid out alike, so that a reader finds an op's twins by its file's name."""

import importlib
from dataclasses import fields

import pytest
import torch

from manylora.ops import interfaces
from manylora.ops.backend import Backend
from tests.support.rig import Rig

KINDS = [field for field in fields(Backend) if field.type.__module__ == interfaces.__name__]


@pytest.mark.parametrize("name", ["reference", "cpu", "cuda"])
def test_each_kind_of_op_has_a_file_of_the_same_name(name):
    if name == "cuda":
        pytest.importorskip("triton")
    module = importlib.import_module(f"manylora.ops.{name}.backend")
    ops = Rig(getattr(module, f"{name.title()}Backend"), "cpu", torch.float32, pages=1).ops
    assert len(KINDS) >= 8
    for kind in KINDS:
        implementation = getattr(ops, kind.name)
        assert isinstance(implementation, kind.type)
        assert type(implementation).__module__ == f"manylora.ops.{name}.{kind.name}"
