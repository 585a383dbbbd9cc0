import torch

from manylora.adapters.canonical import Lora, decode, encode
from tests.support.registry import make_adapter


def test_digest_tells_every_difference_apart():
    a, b = torch.zeros(2, 6), torch.zeros(2, 4)
    different = [
        {"x": Lora(a, b, 1.0)},
        {"y": Lora(a, b, 1.0)},
        {"x": Lora(a, b, 2.0)},
        {"x": Lora(b, a, 1.0)},
        {"x": Lora(a + 1, b, 1.0)},
        {"x": Lora(a.half(), b.half(), 1.0)},
        {"x": Lora(a.bfloat16(), b.bfloat16(), 1.0)},
    ]
    assert len({make_adapter(modules).digest for modules in different}) == len(different)


def test_digest_covers_a_large_adapter_to_its_end():
    modules = {"x": Lora(torch.zeros(3, 500_000), torch.zeros(3, 500_000), 1.0)}
    first = make_adapter(modules)
    modules["x"].b[-1, -1] = 1
    assert make_adapter(modules).digest != first.digest
    assert not first.modules["x"].b.any()


def test_digest_ignores_order_and_strides(llama, plain):
    adapter = llama.read(plain)
    again = {
        path: Lora(lora.a, lora.b.T.contiguous().T, int(lora.scale))
        for path, lora in reversed(decode(encode(adapter)).modules.items())
    }
    assert make_adapter(again).digest == adapter.digest


def test_digest_follows_the_effective_scale(llama, edit):
    digest = llama.read(edit(lora_alpha=16)).digest
    assert llama.read(edit(alpha_pattern={".*": 16}, lora_dropout=0.1)).digest == digest
    assert llama.read(edit(lora_alpha=16, use_rslora=True)).digest != digest
