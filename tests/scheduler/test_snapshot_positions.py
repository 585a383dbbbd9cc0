"""Where a prompt takes snapshots, given how much of it an earlier request had too."""

import pytest

from manylora.scheduler.cache.snapshot_positions import initial_positions
from manylora.spec.messages import Request
from manylora.spec.sampling import Sampling

END = 2


@pytest.mark.parametrize(
    ("start", "shared_end", "message_ends", "expected"),
    [
        (0, 0, [500], [992]),  # nothing says yet that anyone shares it
        (0, 208, [], [208, 992]),
        (0, 800, [], [192, 400, 592, 800, 992]),
        (0, 800, [500, 700], [192, 400, 496, 592, 800, 992]),
        (496, 800, [500, 700], [640, 800, 992]),
        (992, 992, [500], []),
    ],
)
def test_a_shared_stretch_gets_some_along_it_and_one_after_the_system_message(
    start, shared_end, message_ends, expected
):
    prompt = [END if position in message_ends else 7 for position in range(1000)]
    request = Request(id=0, prompt=prompt, sampling=Sampling(), end_tokens=(END, 3))
    assert sorted(initial_positions(request, start, shared_end)) == expected
