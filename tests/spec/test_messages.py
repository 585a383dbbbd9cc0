"""What crosses the line between the front and the engine."""

import msgspec

from manylora.spec.messages import Add, Request
from manylora.spec.sampling import Sampling


def test_what_requests_share_is_sent_once_and_the_rest_stays_their_own():
    biased = Sampling(logit_bias=dict.fromkeys(range(1000), 1.0))
    rows = [([7] * 5000, biased)] * 50 + [([8], biased), ([8], Sampling(seed=1)), ([9], Sampling())]
    requests = [
        Request(id=id, prompt=prompt, sampling=sampling, sample=id, end_tokens=(len(prompt),))
        for id, (prompt, sampling) in enumerate(rows)
    ]
    data = msgspec.msgpack.encode(Add.pack(requests))
    assert len(data) < 2 * len(msgspec.msgpack.encode(requests[0]))
    assert msgspec.msgpack.decode(data, type=Add).unpack() == requests
