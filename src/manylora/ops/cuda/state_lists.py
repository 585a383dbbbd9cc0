"""The work lists of recurrent layers. `kernels/states.py` gives the fields of their records.

A *work list* is an array of int32 words that the host builds for each step, and that tells a kernel
which rows to work on.

state_prompts   a header, then each prefill sequence's rows as one run
state_tiles     a header, then those runs cut into tiles

A step with drafts, or guessed tokens, has no prefill. There `state_prompts` has a run for each
decode row with the drafts that follow it, and then zeros.
"""

import numpy as np

from manylora.ops.batch import GraphKey, Ints, Spans, expand_counts
from manylora.ops.cuda.kernels import states
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Limits

_RUN_WORDS: int = states.RUN_WORDS.value


class StateLists:
    def __init__(self, limits: Limits, tile_rows: int) -> None:
        self._limits = limits
        self._tile_rows = tile_rows

    def capacity(self, key: GraphKey) -> dict[str, int]:
        """Return the most words in each list of a step with this key, to size the lists' buffer."""
        if key.has_drafts:
            return {"state_prompts": (1 + key.rows) * _RUN_WORDS}
        if not key.has_prefill:
            return {"state_prompts": _RUN_WORDS}
        # Each prefill sequence has at least two rows, and may add one tile that is not full.
        prompts = min(key.rows // 2, self._limits.sequences)
        tiles = ceil_div(key.rows, self._tile_rows) + prompts
        return {
            "state_prompts": (1 + prompts) * _RUN_WORDS,
            "state_tiles": (1 + tiles) * _RUN_WORDS,
        }

    def build(self, key: GraphKey, spans: Spans) -> dict[str, Ints]:
        """Return a step's lists by name. `spans` gives each sequence's rows, decode rows first."""
        is_prefill = spans.size > 1
        decode_rows = len(is_prefill) - int(is_prefill.sum())
        if key.has_drafts:
            # A decode row's number is that of its sequence in `Batch.state_pages`.
            first = np.flatnonzero(spans.draft == 0).astype(np.int32)
            size = np.diff(first, append=decode_rows)
            runs = _run_list(decode_rows, first, size, first, np.zeros_like(first))
            return {"state_prompts": np.pad(runs, (0, (key.rows - len(first)) * _RUN_WORDS))}
        if not key.has_prefill:
            return {"state_prompts": np.array([0, decode_rows, 0, 0], np.int32)}
        row, size, _, sequence = spans.runs()[is_prefill].T
        prompt, tile = expand_counts(-(-size // self._tile_rows))
        earlier = tile * self._tile_rows
        tile_size = np.minimum(size[prompt] - earlier, self._tile_rows)
        tiles = (row[prompt] + earlier, tile_size, sequence[prompt], earlier)
        return {
            "state_prompts": _run_list(decode_rows, row, size, sequence, np.zeros_like(row)),
            "state_tiles": _run_list(decode_rows, *tiles),
        }


def _run_list(decode_rows: int, *fields: Ints) -> Ints:
    header = [len(fields[0]), decode_rows, 0, 0]
    return np.append(header, np.stack(fields, 1)).astype(np.int32)
