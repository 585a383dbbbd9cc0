"""Every step finds a graph, and its key says no more than the step needs."""

from itertools import product

import pytest

from manylora.runner.graph_keys import DeterministicGraphKeys, GraphKeys
from manylora.spec.plan import DraftCosts, Footprint, Limits, Resident
from tests.support.local import Local
from tests.support.zoo import save_expert_forms, save_family

DRAFTS = DraftCosts(most_rows=16, step=1, wait=0, row=0, key=0)
LIMITS = Limits(tokens=300, sequences=40, rank_tokens=2**15, length=64, drafts=DRAFTS)
PLAIN, ON_EXPERTS, WITH_EXTRAS = (
    Resident(0, Footprint(1, 8, head=False, **facts))
    for facts in ({}, {"experts": True}, {"has_extras": True})
)
ADAPTERS = [
    [()],
    [(PLAIN,), ()],
    [(PLAIN,), (ON_EXPERTS,)],
    [(WITH_EXTRAS,)],
    [(PLAIN, ON_EXPERTS)],
]
# Rows, whether some belong to a prompt, and whether some are drafts.
STEPS = [
    (1, False, False),
    (40, False, False),
    (2, True, False),
    (299, True, False),
    (9, False, True),
]


@pytest.mark.parametrize("kind", [GraphKeys, DeterministicGraphKeys])
def test_each_step_has_a_key_that_was_captured(kind):
    keys = kind(LIMITS, padded=True, has_experts=True)
    for (rows, has_prefill, has_drafts), adapters in product(STEPS, ADAPTERS):
        key = keys.fit(rows, has_prefill, adapters, has_drafts)
        assert key in keys.all() and key.rows >= rows


def test_only_a_step_that_may_need_them_has_lora_terms_on_experts():
    keys = GraphKeys(LIMITS, padded=True, has_experts=True)
    found = [keys.fit(1, False, adapters).has_expert_adapters for adapters in ADAPTERS]
    assert found == [False, False, True, True, True]


def test_deterministic_steps_differ_only_in_size():
    keys = DeterministicGraphKeys(LIMITS, padded=True)
    assert len({key._replace(rows=0) for key in keys.all()}) == 1


def test_an_adapter_says_whether_it_changes_a_router_or_a_routed_expert(tmp_path):
    base = save_family(tmp_path / "base", "deepseek_v3")
    local = Local(base)
    paths = save_expert_forms(tmp_path, base)
    footprints = local.engine.scheduler.adapters.footprints
    on_experts = {name for name, path in paths.items() if footprints[local.load(path)].experts}
    assert on_experts == set(paths) - {"kv_b_proj", "shared"}
