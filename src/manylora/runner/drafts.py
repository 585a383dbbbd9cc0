"""Gives each draft a row of its own, and finds out which drafts a step has accepted.

A *chunk* is the tokens of one sequence in one step, and its *drafts* are tokens that are guessed to
follow. Each draft becomes a chunk of one token, so every kernel computes it as an ordinary decode
row. All rows of a step write their KV before any attends, so it sees the drafts before it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from manylora.spec.cache import CacheGroup
from manylora.spec.plan import Chunk, Sample


def with_draft_rows(chunks: list[Chunk], groups: Sequence[CacheGroup]) -> list[Chunk]:
    """Return the chunks, each followed by one for each of its drafts."""
    rows = []
    for chunk in chunks:
        rows.append(chunk)
        if chunk.drafts:
            rows += [_draft_row(chunk, index, groups) for index in range(len(chunk.drafts))]
    return rows


def _draft_row(chunk: Chunk, index: int, groups: Sequence[CacheGroup]) -> Chunk:
    position = chunk.start + 1 + index
    tables = []
    for group, table in zip(groups, chunk.block_tables, strict=True):
        # A table starts at the first block that its chunk reads. It has four bytes for each page.
        passed_blocks = group.first_block(position) - group.first_block(chunk.start)
        tables.append(table[4 * group.pages_per_block * passed_blocks :])
    return replace(
        chunk,
        start=position,
        tokens=[chunk.drafts[index]],
        block_tables=tuple(tables),
        state_pages=chunk.draft_state_pages[index] if chunk.state_pages else b"",
        drafts=(),
        assumed=chunk.drafts[: index + 1],
    )


def accepted_samples(rows: Sequence[Chunk], samples: Sequence[Sample]) -> dict[int, list[Sample]]:
    """By slot, the samples of a chunk's own row and of its accepted drafts' rows.

    A *slot* identifies a running sequence. Each slot's `rows` are in the order of
    `with_draft_rows`. A draft's row lists in `assumed` the drafts up to and including its own, and
    is accepted if each of them is the token that the row before it sampled.
    """
    accepted: dict[int, list[Sample]] = {}
    drafts: dict[int, tuple[int, ...]] = {}  # a grammar may have cut them short since the launch
    for row, sample in zip(rows, samples, strict=True):
        if not row.assumed:
            accepted[row.slot] = [sample]
            drafts[row.slot] = row.drafts
            continue
        so_far = accepted[row.slot]
        is_next = len(so_far) == len(row.assumed) <= len(drafts[row.slot])
        # A row that is not finite has token -1. It fails its request in the next step, as it would
        # have without drafts.
        if is_next and so_far[-1].token == row.assumed[-1] and sample.token >= 0:
            so_far.append(sample)
    return accepted
