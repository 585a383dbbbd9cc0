"""What users may choose, at launch and for each request."""

import msgspec
import numpy as np
import pytest

from manylora.spec.errors import ModelError, RequestError
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings, format_size, parse_size

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), (" 8 GB", 8 * 10**9), ("1.5g", 15 * 10**8), ("100", 100), (7, 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "GiB", "-1GiB", "8 gallons", "1e9", "nan", "9" * 400], ids=len
)
def test_what_is_no_size(text):
    with pytest.raises(ModelError, match="512MiB"):
        parse_size(text)


def test_sizes_are_shown_in_a_form_that_can_be_typed():
    for size in (5, 1536, 2**29, 3 * 2**30):
        assert parse_size(format_size(size)) == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"),
        ("load_format", "gguf"),
        ("max_model_len", 0),
        ("max_num_seqs", -1),
        ("max_num_seqs", True),
        ("max_num_batched_tokens", 1.5),
        ("pool_size", "1GiB"),
        ("host_cache", 2**70),
        ("seed", "7"),
        ("memory_fraction", "0.5"),
        ("graphs", "no"),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ModelError, match=f"{name} is {value!r}"):
        Settings(model="m", **{name: value})


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [-1, 2**31, 1.0, True],
        "min_tokens": [-1, 257, None],
        "n": [0, 4097],
        "temperature": [NAN, INF, -0.1, "1", None, 10**400],
        "top_k": [-2, 2**63],
        "top_p": [-0.1, 1.1],
        "min_p": [-0.1, NAN],
        "presence_penalty": [2.1],
        "frequency_penalty": [-2.1],
        "repetition_penalty": [0, INF],
        "seed": [2**64, 0.5],
        "logprobs": [1025, True],
        "prompt_logprobs": [-1],
        "logit_bias": [{-1: 1}, {2**63: 1}, {"5": 1}, {5: NAN}, {4: 1, 5: NAN}, {5: -INF}, [5]],
        "stop_token_ids": [[-1], [2**63], "5", list(range(1025))],
        "stop": ["", [""], [5], "x" * 1025, ["x"] * 1025, None],
        "ignore_eos": [1],
    }.items(),
)
def test_bad_sampling_is_named(name, values):
    for value in values:
        with pytest.raises(RequestError, match=name) as refusal:
            Sampling(**{name: value})
        assert refusal.value.param == name


@pytest.mark.parametrize("seed", [-(2**63), 2**64 - 1])
def test_the_extremes_survive_the_way_to_the_engine(seed):
    sampling = Sampling(
        max_tokens=None, top_k=2**63 - 1, seed=seed, logit_bias={0: -1e30}, stop=["x"], top_p=1
    )
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(sampling), type=Sampling) == sampling


def test_numpy_numbers_become_plain_ones():
    sampling = Sampling(seed=np.int64(7), temperature=np.float32(0.5))
    assert msgspec.json.encode(sampling) == b'{"temperature":0.5,"seed":7}'
