"""The limits that a body meets before it is decoded."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manylora.server.bodies import read_object
from manylora.server.large_json import json_limits
from manylora.server.large_json.json_limits import MAX_PARTS, check_json_limits
from manylora.spec.errors import RequestError

TEXT = st.text('[]{}:,"\\aé', max_size=6)
VALUE = st.recursive(
    st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8
)


def depth_and_parts(value):
    if not isinstance(value, dict | list):
        return 0, 0
    keys = len(value) if isinstance(value, dict) else 0
    inner = [depth_and_parts(each) for each in (value.values() if keys else value)]
    return 1 + max((d for d, _ in inner), default=0), 1 + keys + sum(p for _, p in inner)


@settings(max_examples=100, deadline=None)
@given(st.dictionaries(TEXT, VALUE, min_size=1), st.integers(1, 4))
def test_the_scan_counts_exactly_wherever_its_blocks_end(value, block_bytes):
    data = json.dumps(value, ensure_ascii=False).encode()
    depth, parts = depth_and_parts(value)
    with patch.multiple(json_limits, _BLOCK_BYTES=block_bytes, MAX_PARTS=parts):
        check_json_limits(data, depth)
        with pytest.raises(RequestError, match="levels deep"):
            check_json_limits(data, depth - 1)
    with (
        patch.multiple(json_limits, _BLOCK_BYTES=block_bytes, MAX_PARTS=parts - 1),
        pytest.raises(RequestError, match="too many arrays"),
    ):
        check_json_limits(data, depth)


@pytest.mark.parametrize(
    "value",
    [b"[%b0]" % (b"[]," * MAX_PARTS), b'{%b"0":0}' % (b'"1":1,' * MAX_PARTS)],
    ids=["arrays", "keys"],
)
def test_too_many_parts_are_refused_undecoded_and_their_field_is_named(value):
    data = b'{"prompt": "a", "stuffed" : %b, "n": 1}' % value
    with patch("msgspec.json.decode") as decode, pytest.raises(RequestError) as refusal:
        read_object(data)
    assert not decode.called
    assert refusal.value.param == "stuffed" and str(MAX_PARTS) in str(refusal.value)


def test_token_ids_and_brackets_in_text_do_not_count():
    fields = {"prompt": [[7] * 512] * 2048, "text": '[{"a":\\' * MAX_PARTS}
    assert read_object(json.dumps(fields).encode()) == fields
