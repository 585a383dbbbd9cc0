"""The order of calls to torch.distributed, which is replaced: NCCL itself needs several GPUs."""

import os
from unittest import mock

import pytest
import torch

from manylora.parallel import group as module
from manylora.spec.model.shards import Shard


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_every_collective_has_run_before_memory_is_measured(monkeypatch, groups):
    dist, connects = mock.Mock(), []
    dist.init_process_group = lambda *_, **__: connects.append(os.environ["NCCL_RUNTIME_CONNECT"])
    dist.new_subgroups_by_enumeration = lambda ranks, _: (tuple(ranks[0]), None)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(module, "dist", dist)
    monkeypatch.setattr(module, "_all_gather", dist.all_gather)
    monkeypatch.setattr(module, "_reduce_scatter", dist.reduce_scatter)

    def used():
        return {(name, keywords.get("group")) for name, _, keywords in dist.method_calls}

    group = module.Group(Shard(0, 4, groups), None, torch.device("cpu"), False)
    assert connects == ["0"]
    at_the_start = used()
    dist.reset_mock()
    for name in vars(module.Group):
        if not name.startswith("_") and name != "waiting":
            getattr(group, name)(1 if name == "all_reduce_min" else torch.zeros(8, 3))
    assert used() == at_the_start and len(at_the_start) >= 3
