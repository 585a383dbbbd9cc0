"""Families with recurrent layers give PEFT's answer in every form, and after a preemption."""

import pytest

from manylora.models.registry import read_model
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from tests.engine.test_families import run_together, without_experts
from tests.support.checks import assert_matches, prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, save_adapter
from tests.support.zoo import (
    ACTIVATED,
    FORMS,
    INVOCATION,
    SPECIAL_FORMS,
    save_expert_forms,
    save_family,
)

pytestmark = pytest.mark.slow
families = pytest.mark.parametrize(
    "family", ["granitemoehybrid-experts", "lfm2", "qwen3_next", "nemotron_h-experts"]
)
_INTO_BLOCK = ["in_proj", "in_proj_qkvz", "in_proj_ba"]
# The forms are written for Llama. These modules go with each of its own.
COUNTERPARTS = {
    "k_proj": _INTO_BLOCK,
    "v_proj": _INTO_BLOCK,
    "o_proj": ["out_proj"],
    "up_proj": ["w3"],
    "down_proj": ["w2"],
    "norm": ["norm_f"],
}


def on_recurrent_blocks_too(model, config):
    config = dict(without_experts(model, config))
    for field in ("target_modules", "modules_to_save"):
        if names := config.get(field):
            config[field] = names + [x for name in names for x in COUNTERPARTS.get(name, ())]
    return config


def save_all_forms(folder, base):
    model = read_model(base)
    forms = FORMS | {name: form(model) for name, form in SPECIAL_FORMS.items()}
    forms = {name: on_recurrent_blocks_too(model, x) for name, x in forms.items() if x is not None}
    forms["all-linear, as PEFT expands it"] = {}
    paths = {
        name: save_adapter(folder / f"dense-{seed}", base, seed, **config)
        for seed, (name, config) in enumerate(forms.items())
    }
    return paths | save_expert_forms(folder, base)


@families
def test_all_forms(family, tmp_path):
    base = save_family(tmp_path, family)
    run_together(base, save_all_forms(tmp_path, base), budgets=[150])


@families
def test_preempted_sequences_go_on_the_same_with_an_activated_lora(family, tmp_path):
    base = save_family(tmp_path, family)
    model = read_model(base)
    config = on_recurrent_blocks_too(model, ACTIVATED | {"r": 2})
    path = save_adapter(tmp_path / "a", base, **config)
    # The three sequences' states fit, but not with the 33 blocks that they grow to.
    state_pages = page_layout(model, model_sites(model), item_bytes=4).state_pages
    local = Local(base, pages=4 * state_pages + 22, max_num_batched_tokens=24)
    digest = local.load(path)
    answers = [
        local.submit(prompt(n) + INVOCATION, digest, adapters_from=n, max_tokens=150)
        for n in (5, 20, 33)
    ]
    local.run()
    assert local.engine.stats().preemptions
    oracle = Oracle(base, path)
    for answer in answers:
        assert len(answer.tokens) == 150
        assert_matches(answer, oracle, unlike=Oracle(base))
