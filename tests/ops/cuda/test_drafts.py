"""How the work lists treat the rows of drafts."""

import numpy as np
import pytest

from manylora.ops.batch import GraphKey, Spans
from manylora.spec.plan import Limits

work_lists = pytest.importorskip("manylora.ops.cuda.work_lists")
TILING = work_lists.QueryTiling(prefill_tokens=16, extra_decode_tiles=33)
LIMITS = Limits(tokens=64, sequences=8, rank_tokens=64, length=2**17)


def splits_by_position(start, rows):
    """Into how many parts the context of each row is cut, for one sequence and its drafts."""
    row = np.arange(rows, dtype=np.int32)
    spans = Spans(row, row * 0 + 1, start + row, row, row, row * 0 - 1, np.zeros((0, 4), np.int32))
    key = GraphKey(rows, has_adapters=False, has_prefill=False, has_drafts=rows > 1)
    tiles = work_lists.CudaWorkLists(LIMITS, [TILING], None).build(key, spans)[TILING.decode_list]
    tiles = tiles.reshape(-1, work_lists.QUERY_WORDS)
    return {position: splits for _, size, position, _, _, splits, *_ in tiles.tolist() if size}


@pytest.mark.parametrize("start", [0, 187, 4156, 4221, 100_000])
def test_a_lone_requests_drafts_are_split_as_single_tokens_are(start):
    singly = {}
    for position in range(start, start + 8):
        singly |= splits_by_position(position, 1)
    assert splits_by_position(start, 8) == singly
    assert start == 0 or max(singly.values()) > 1
