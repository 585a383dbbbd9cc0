"""What the replacement benchmark pushes, and which gaps it counts."""

import pytest
import torch

from manylora.bench.generated import AdapterMaker, trained_versions
from manylora.bench.load import Trace
from manylora.bench.report import summarize_replacing
from manylora.bench.shapes import SHAPES
from manylora.models.registry import parse_config

MODEL = parse_config(SHAPES["tiny"])


def test_every_version_differs_in_every_tensor():
    first, second = trained_versions(MODEL, 16, 2)
    assert len(first.tensors) == 2 * 7 * len(MODEL.layers)
    assert not any(torch.equal(first.tensors[key], second.tensors[key]) for key in first.tensors)


def test_generated_dora_has_gains_on_every_projection():
    plain, dora = (AdapterMaker(MODEL, "float32").make("x", 16, dora) for dora in (False, True))
    assert not plain.has_extras and plain.digest != dora.digest
    sizes = {path: lora.b.shape[1:] for path, lora in dora.modules.items()}
    assert {path: gain.shape for path, gain in dora.gains.items()} == sizes


def test_a_gap_that_begins_before_the_first_replacement_counts_as_during_it():
    traces = [Trace("a", deliveries=[0, 1, 2, 3, 8, 9]), Trace("a", deliveries=[1, 2, 3, 5, 6])]
    figures = summarize_replacing(traces, [(3.5, 4), (4, 5), (5, 8)])
    assert (figures.gap_ratio, figures.replace_ms.p50) == pytest.approx((5, 1000))
