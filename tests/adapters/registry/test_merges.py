"""LoRAX's merges: the arithmetic, and their life in the registry."""

import asyncio
from contextlib import closing

import pytest
import torch

from manylora.adapters.canonical import Lora
from manylora.adapters.merging import Method, Recipe, merge
from manylora.adapters.registry import merge_cache as merges
from manylora.adapters.registry.registry import Registry
from manylora.spec.errors import AdapterError, AdapterNotFoundError
from tests.support.registry import Store, digest_of, in_a_loop, make_adapter, settle
from tests.support.tiny import save_adapter


def adapter(values, paths=("q",), scale=1.0, rank=1):
    """Its A's hold these values, and its B's ten times them."""
    a = torch.tensor([values] * rank, dtype=torch.float32)
    return make_adapter({path: Lora(a, 10 * a, scale) for path in paths})


def merged(members, *method):
    return merge(Recipe(tuple(each.digest for each in members), Method(*method)), members)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (("linear", 0.0), [1, -11, 0.25, 11]),
        (("dare_linear", 1.0), [1, -11, 0.25, 11]),
        (("ties", 1.0, "total"), [9, -11 / 3, 0.375, 5.5]),
        (("ties", 1.0, "frequency"), [-4, -11 / 3, 0.375, 5.5]),
        (("dare_ties", 1.0, "frequency"), [-4, -11 / 3, 0.375, 5.5]),
        (("ties", 0.6, "total"), [9, -4.5, 0, 5.5]),  # each keeps its two largest
        (("ties", 0.0), [0, 0, 0, 0]),
    ],
)
def test_each_factor_is_combined_by_itself(method, expected):
    rows = [9, -2, 0.25, 5], [-1, -4, 0.25, 3], [-3, -0.5, -0.25, 0]
    lora = merged([adapter(row) for row in rows], (1, 2, 2), *method).modules["q"]
    torch.testing.assert_close(lora.a[0], torch.tensor(expected, dtype=torch.float32))
    torch.testing.assert_close(lora.b, 10 * lora.a)


def test_signs_are_elected_before_weighting_and_a_tie_is_positive():
    members = [adapter([2, 3]), adapter([-2, -1])]
    assert merged(members, (1, 100), "ties").modules["q"].a.tolist() == [[2, 3]]
    assert merged(members, (-1, 1), "ties").modules["q"].a.tolist() == [[-2, -3]]


@pytest.mark.parametrize(("strategy", "both"), [("dare_linear", 3), ("dare_ties", 1.5)])
def test_dare_drops_repeatably_and_does_not_rescale(strategy, both):
    members = [adapter([1] * 4000), adapter([2] * 4000)]
    made = merged(members, (1, 1), strategy, 0.25)
    lora = made.modules["q"]
    shares = [(lora.a == value).float().mean().item() for value in (0, 1, 2, both)]
    assert shares == pytest.approx([9 / 16, 3 / 16, 3 / 16, 1 / 16], abs=0.03)
    assert not torch.equal(lora.b, 10 * lora.a)
    assert merged(members, (1, 1), strategy, 0.25).digest == made.digest


def test_modules_are_united_under_the_first_scale():
    members = [adapter([1], ("q", "k"), scale=2), adapter([10], ("q", "v"), scale=7)]
    found = {p: (x.a.item(), x.scale) for p, x in merged(members, (3, 0.5)).modules.items()}
    assert found == {"q": (8, 2), "k": (3, 2), "v": (5, 2)}


def test_what_has_no_merge_is_refused():
    uneven = make_adapter(adapter([1], scale=2).modules | adapter([1], ("k",), rank=2).modules)
    with pytest.raises(AdapterError, match=r"ranks in q must be equal, but are \[1, 2\]"):
        merged([uneven, adapter([1], rank=2)], (1, 1))
    with pytest.raises(AdapterError, match="the first has no v"):
        merged([uneven, adapter([1], ("v",), rank=2)], (1, 1))


async def digest(registry, *weights, names=("a", "b")):
    async with registry.merged(names, Method(weights, "dare_ties", 0.5)) as name:
        assert name not in registry
        return await digest_of(registry, name)


@in_a_loop
async def test_a_merge_is_made_once_stays_unlisted_and_follows_its_members():
    reads = []
    with closing(Registry(store := Store(), None, None, [])) as registry:
        await registry.load("a", lambda: reads.append(1) or adapter([1, 2, 3, 4]))
        await registry.load("b", lambda: adapter([5, 6, 7, 8]))

        async def use():
            async with registry.merged("ab", Method((1, 1))) as name:
                return name

        assert (len({*await asyncio.gather(*(use() for _ in range(20)))}), len(reads)) == (1, 2)
        first = await digest(registry, 1, 1)
        assert first in store.digests
        assert [each.name for each in await registry.listing()] == ["a", "b"]
        async with registry.merged("ab", Method((1, 1), "dare_ties", 0.5)) as old:
            await registry.load("b", lambda: adapter([9, 9, 9, 9]), replace=True)
            assert await digest(registry, 1, 1) != first
            assert await digest_of(registry, old) == first  # made again, from the old member
        assert adapter([5, 6, 7, 8]).digest not in store.digests
        await registry.remove("b")
        with pytest.raises(AdapterNotFoundError, match='"b"'):
            await digest(registry, 1, 1)


@in_a_loop
async def test_only_so_many_idle_merges_are_kept(monkeypatch):
    monkeypatch.setattr(merges, "MAX_IDLE", 3)
    with closing(Registry(store := Store(), None, None, [])) as registry:
        await registry.load("a", lambda: adapter([1] * 64))
        await registry.load("b", lambda: adapter([2] * 64))
        async with registry.merged("ab", Method((5, 5))) as busy:
            made = [await digest(registry, 1, weight) for weight in range(10)]
            assert store.digests & {*made} == {*made[-3:]}
            assert await digest_of(registry, busy) in store.digests
        assert len(store.digests) == 2 + 3
        assert await digest(registry, 1, 0) == made[0]


@in_a_loop
async def test_a_merge_that_fails_or_is_cancelled_leaves_nothing(llama, plain, tmp_path):
    with closing(Registry(store := Store(), llama.read, None, [])) as registry:
        await registry.load("a", str(plain))
        for name, config in {"dora": {"use_dora": True}, "thin": {"r": 4}}.items():
            await registry.load(name, str(save_adapter(tmp_path / name, llama.folder, **config)))
        for other, cause in ("dora", "more than plain LoRA"), ("thin", "its rank is 4"):
            with pytest.raises(AdapterError, match=cause):
                await digest(registry, 1, 1, names=("a", other))
        store.stall()
        making = asyncio.create_task(digest(registry, 1, 2, names="aa"))
        await store.called.wait()
        making.cancel()
        await asyncio.wait([making])
        store.open.set()
        for name in ("a", "dora", "thin"):
            await registry.remove(name)
        await settle()
        assert not store.digests
