"""The order in which requests get their outputs while the front is behind."""

import pytest

from manylora.engine.front.output_queue import OUTPUTS_PER_ROUND, REQUESTS_PER_ROUND, OutputQueue
from manylora.spec.messages import Failure, Output, Request
from manylora.spec.sampling import Sampling

CROWD = 500


class Front:
    def __init__(self):
        self.delivered = []
        self.confirmed = []
        self.queue = OutputQueue(self.confirmed.append)

    def open(self, id, listener=None, **fields):
        request = Request(id=id, prompt=[1], sampling=Sampling(), **fields)
        self.queue.open(request, listener or self.delivered.append)

    def step(self, ids, token=5):
        self.queue.put([Output(id, token) for id in ids])

    def served(self):
        return list(dict.fromkeys(output.id for output in self.delivered))


@pytest.mark.parametrize(
    "fields_of",
    [
        lambda id: {"adapters": (("a", 1.0),)},
        lambda id: {"adapters": (("a", 1 + id / 1000),)},
        lambda id: {"adapters": ((f"a{id}", 1.0),), "tenant": "crowd"},
    ],
    ids=["one adapter", "mixes", "a tenant's adapters"],
)
def test_another_clients_request_passes_a_crowd(fields_of):
    front = Front()
    for id in range(CROWD):
        front.open(id, **fields_of(id))
    front.open(CROWD, adapters=(("b", 1.0),))
    front.step(range(CROWD + 1))
    front.queue.deliver_round()
    assert front.served() == [0, CROWD, *range(1, REQUESTS_PER_ROUND - 1)]


def test_a_request_gets_all_its_outputs_in_one_turn_and_then_waits_for_the_others():
    front = Front()
    for id in range(3):
        front.open(id)
    for token in range(OUTPUTS_PER_ROUND):
        front.step(range(3), token)
    front.queue.deliver_round()
    assert front.delivered == [Output(0, token) for token in range(OUTPUTS_PER_ROUND)]
    front.delivered.clear()
    front.step(range(3))
    front.queue.deliver_all()
    assert front.served() == [1, 2, 0]
    assert not front.queue


def test_outputs_of_cancelled_requests_are_dropped_and_still_confirmed():
    """The engine would otherwise wait for ever for their receipts."""
    front = Front()

    def stop_at_once(output):
        front.delivered.append(output)
        front.queue.close(output.id)

    front.open(0, stop_at_once)
    front.open(1)
    front.step([0, 1])
    front.step([0, 1])
    assert sum(front.confirmed) == 0
    assert front.queue.close(1)
    front.step([1])
    front.queue.deliver_all()
    assert front.delivered == [Output(0, 5)]
    assert sum(front.confirmed) == 5


def test_a_failure_is_the_last_output_of_each_request_that_has_not_finished():
    front = Front()
    front.open(0)
    front.open(1)
    last = Output(0, 5, finish="length")
    front.queue.put([last])
    front.queue.deliver_round()
    front.step([1])
    failure = Failure("engine", "closed")
    front.queue.fail_all(failure)
    front.queue.deliver_all()
    assert front.delivered == [last, Output(1, failure=failure)]
