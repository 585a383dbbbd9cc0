"""Chooses where in a prompt its recurrent state is cached, as a *snapshot*.

A prefix can be skipped only up to a snapshot. But each takes as much memory as the KV of a thousand
tokens, and ends a step's chunk, so a prompt takes only a few. All lie at borders of blocks.
"""

from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.messages import Request

# A chat template may end a prompt with a few tokens that the next turn's prompt lacks, such as an
# opened <think>. The prompt's snapshot is taken at least so many tokens before its end.
_PROMPT_TAIL = 6
_NEAR_ENOUGH = 32  # a snapshot also serves requests that part from the prompt so much later
_MOST_SNAPSHOTS = 8
# A shared stretch is cut into so many parts, unless they would be shorter than so many tokens.
_MOST_PARTS = 4
_SHORTEST_PART = 128


def initial_positions(request: Request, start: int, shared_end: int) -> set[int]:
    """Return the snapshots of a prompt that is computed from `start` on.

    Up to `shared_end` its KV is cached, so an earlier request had those tokens too. Later ones will
    likely share some of them, and part at the end of the system message, or anywhere.
    """
    positions = {_border(len(request.prompt) - _PROMPT_TAIL), shared_end}
    stretch = shared_end - start
    parts = min(stretch // _SHORTEST_PART, _MOST_PARTS)
    positions |= {_border(start + stretch * part // parts) for part in range(1, parts)}

    # In a chat, the token that ends an answer also ends every message before it.
    shared = request.prompt[:shared_end]
    message_ends = [shared.index(token) for token in request.end_tokens if token in shared]
    first_end = _border(min(message_ends, default=0))
    if start + _NEAR_ENOUGH <= first_end < shared_end:
        positions.add(first_end)
    return {position for position in positions if position > start}


def add_position(wanted: set[int], position: int, computed: int) -> int:
    """Add a snapshot at or shortly before a position to a running prompt's, and return where.

    A waiting request that shares the prompt up to `position` asks for this. If the prompt's
    `computed` tokens are past that position, or `wanted` is full, none is added, but its KV will at
    least be cached up to there. The waiting request then takes the snapshot itself.
    """
    near = [each for each in wanted if position - _NEAR_ENOUGH <= each <= position]
    if near:
        return max(near)
    if position >= computed and len(wanted) < _MOST_SNAPSHOTS:
        wanted.add(position)
    return position


def _border(position: int) -> int:
    return position // BLOCK_TOKENS * BLOCK_TOKENS
