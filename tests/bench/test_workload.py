"""What is sent, and the adapters that it is sent to."""

import math
from collections import Counter

import pytest
import torch

from manylora.bench.generated import AdapterMaker
from manylora.bench.shapes import SHAPES
from manylora.bench.workload import Popularity, Workload
from manylora.models.registry import parse_config
from manylora.spec.model.names import HEAD
from manylora.spec.model.sites import model_sites


def workload(**fields):
    return Workload(**{"requests": 20_000, "input_len": 16, "output_len": 1} | fields)


@pytest.mark.parametrize(
    ("popularity", "weights"),
    [(Popularity.ZIPF, [12, 6, 4, 3]), (Popularity.UNIFORM, [1, 1, 1, 1])],
)
def test_draws_follow_their_weights_and_seed(popularity, weights):
    draws = workload(adapters=4, popularity=popularity).draws()
    shares = [Counter(draws)[i] / len(draws) for i in range(4)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.015)
    assert draws == workload(adapters=4, popularity=popularity).draws()
    assert draws != workload(adapters=4, popularity=popularity, seed=1).draws()


def test_arrivals_are_poisson():
    gaps = torch.tensor(workload(rate=20).arrivals()).diff()
    assert [gaps.mean(), gaps.std()] == pytest.approx([0.05, 0.05], rel=0.05)


def test_no_prompt_comes_again_in_a_second_run():
    same = workload(requests=100)
    assert len({tuple(prompt) for _ in range(2) for prompt in same.prompts(512)}) == 200


@pytest.mark.parametrize(
    ("shape", "billions"), [("llama-3.1-8b", 8.03), ("qwen3-0.6b", 0.596), ("qwen2.5-32b", 32.76)]
)
def test_shapes_have_their_models_sizes(shape, billions):
    model = parse_config(SHAPES[shape])
    modules = model_sites(model).modules
    count = sum(math.prod(modules[path]) for path in modules if not (model.tied and path == HEAD))
    assert count / 1e9 == pytest.approx(billions, rel=1e-3)


def test_a_generated_adapters_digest_names_its_content():
    def made(name, rank):
        adapter = AdapterMaker(parse_config(SHAPES["tiny"]), "float32").make(name, rank)
        assert (len(adapter.modules), adapter.rank) == (2 * 7, rank)
        return adapter.digest, adapter.modules["model.layers.1.mlp.up_proj"].b[0].tolist()

    first = made("a", 8)
    assert made("a", 8) == first
    for digest, values in (made("b", 8), made("a", 16)):
        assert digest != first[0] and values != first[1]


@pytest.mark.parametrize("rank", [8, 1024])  # the second needs more numbers than the buffer has
def test_a_generated_term_is_a_tenth_of_its_input(rank):
    model = parse_config(SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 1})
    lora = AdapterMaker(model, "float32").make("a", rank).modules["model.layers.0.mlp.down_proj"]
    x = torch.randn(
        32, model.layers[0].mlp.intermediate, generator=torch.Generator().manual_seed(1)
    )
    assert (lora.scale * x @ lora.a.T @ lora.b).std() == pytest.approx(0.1, rel=0.2)
