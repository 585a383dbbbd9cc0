"""What is kept from one step never shows in the next, and shared pages are found."""

import random
from array import array
from itertools import takewhile

import pytest
import torch

from manylora.bench.shapes import SHAPES
from manylora.models.registry import parse_config
from manylora.ops.config import BackendConfig
from manylora.runner.batches import BatchBuilder, in_row_order
from manylora.runner.graph_keys import GraphKeys
from manylora.spec.cache import BLOCK_TOKENS, blocks_for
from manylora.spec.model.sites import model_sites
from manylora.spec.pages import page_layout
from manylora.spec.plan import Chunk, Footprint, Limits, Resident

cuda = pytest.importorskip("manylora.ops.cuda.backend")
LIMITS = Limits(tokens=64, sequences=8, rank_tokens=2**12, length=256)
KEYS = GraphKeys(LIMITS, padded=True)


def adapter(page, rank=8, weight=1.0):
    return (Resident(page, Footprint(1, rank, head=False), weight),)


def new_backend():
    model = parse_config(SHAPES["tiny"])
    sites = model_sites(model)
    layout = page_layout(model, sites, torch.float32.itemsize)
    config = BackendConfig(sites, layout, LIMITS, torch.device("cpu"), torch.float32)
    return cuda.CudaBackend(config, cuda.Tuning(132, 232448, 4, False, False))


def chunk(slot, pages, start, count=1, adapters=()):
    table = array("i", pages[: blocks_for(start + count)]).tobytes()
    return Chunk(slot, start, count, [1] * count, (table,), adapters)


def build(builder, chunks):
    chunks = in_row_order(chunks)
    rows = sum(each.count for each in chunks)
    key = KEYS.fit(rows, rows > len(chunks), [each.adapters for each in chunks])
    return builder.for_step(key, chunks)


@pytest.mark.parametrize(
    "second",
    [
        [(1, adapter(3)), (1, adapter(3)), (5, adapter(4))],
        [(1, adapter(3)), (1, adapter(3)), (6, adapter(4))],
        [(1, adapter(3)), (1, adapter(4)), (5, adapter(4))],
        [(1, adapter(3)), (1, adapter(3)), (5, adapter(5))],
        [(1, adapter(3)), (1, adapter(3)), (5, adapter(4, rank=16))],
        [(1, adapter(3)), (1, adapter(3)), (5, adapter(4, weight=0.5))],
    ],
    ids=["the same", "a size", "who has which", "a page", "a rank", "a weight"],
)
def test_a_steps_work_lists_do_not_depend_on_the_step_before(second):
    first = [(1, adapter(3)), (1, adapter(3)), (5, adapter(4))]
    builder = BatchBuilder(new_backend())
    for start, step in ((10, first), (20, second)):
        chunks = [chunk(slot, range(2), start, *each) for slot, each in enumerate(step)]
        batch = build(builder, chunks)
        for name, words in new_backend().work_lists.build(batch.key, batch.spans).items():
            assert batch.work_lists[name][: len(words)].tolist() == words.tolist(), name


def test_a_row_shares_its_cached_blocks_up_to_the_first_that_differs():
    rng = random.Random(0)
    builder = BatchBuilder(new_backend())
    found = set()
    for _ in range(50):
        tables = [[block + 10 * (rng.random() < 0.2) for block in range(6)] for _ in range(5)]
        starts = [rng.randrange(6 * BLOCK_TOKENS) for _ in tables]
        chunks = [chunk(slot, tables[slot], starts[slot]) for slot in range(5)]
        expected = [0]
        for row in range(1, 5):
            cached = range(min(starts[row - 1 : row + 1]) // BLOCK_TOKENS)
            is_same = [tables[row][block] == tables[row - 1][block] for block in cached]
            expected.append(BLOCK_TOKENS * sum(takewhile(bool, is_same)))
        assert build(builder, chunks).spans.shared.tolist() == expected
        found |= set(expected)
    assert len(found) >= 4
