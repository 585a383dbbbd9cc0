"""The reference sampler against transformers' filters, and the Triton one against it."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from manylora.ops import sampling_params
from manylora.ops.reference.sampling import ReferenceSampling
from tests.support.rig import Rig

FILTERS = [  # temperature, top-k, top-p, min-p
    (1.0, 0, 1.0, 0.0),
    (0.6, 0, 0.8, 0.0),
    (1.5, 7, 1.0, 0.0),
    (1.0, 0, 1.0, 0.2),
    (2.0, 12, 0.7, 0.3),
    (1.0, 1, 1.0, 0.0),
    (1.0, 0, 1e-9, 0.0),
]


def choices(filters):
    records = torch.randint(-(2**31), 2**31, (len(filters), sampling_params.PARAM_WORDS)).int()
    temperature, top_k, top_p, min_p = torch.tensor(filters).T
    records[:, sampling_params.TOP_K] = top_k.int()
    for field, values in (
        (sampling_params.TEMPERATURE, temperature),
        (sampling_params.TOP_P, top_p),
        (sampling_params.MIN_P, min_p),
    ):
        records.view(torch.float32)[:, field] = values
    return records


@pytest.mark.parametrize("chosen", FILTERS)
def test_draws_follow_the_filtered_distribution(chosen):
    torch.manual_seed(0)
    (temperature, top_k, top_p, min_p), draws = chosen, 20_000
    logits = torch.randn(1, 40) * 1.5
    filtered = TopKLogitsWarper(top_k or 40)(None, logits / temperature)
    filtered = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, filtered))
    wanted = filtered.softmax(1)[0] * draws
    tokens = ReferenceSampling().sample(logits.expand(draws, -1), choices([chosen] * draws))
    assert ((tokens.bincount(minlength=40) - wanted).abs() <= 4.5 * wanted.sqrt()).all()


@pytest.mark.parametrize(("vocab", "dtype"), [(300, torch.float32), (20_011, torch.float16)])
def test_the_kernel_draws_the_same_tokens(vocab, dtype):
    backend = pytest.importorskip("manylora.ops.cuda.backend").CudaBackend
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    filters = [(0, 0, 1, 0), *FILTERS, (1, vocab - 1, 0.99, 0)] * 4
    records, logits = choices(filters), (torch.randn(len(filters), vocab) * 2).to(dtype)
    logits[9:18, 5:] = -torch.inf  # fewer tokens left than top-k asks for
    logits[18:27] = logits[18:27].round()  # ties
    logits[27, 7], logits[28, -1], logits[29, 0], logits[30] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    wanted = ReferenceSampling().sample(logits, records)
    assert (wanted < 0).nonzero().flatten().tolist() == [27, 28, 29, 30]
    got = Rig(backend, device, dtype, pages=1).ops.sampling.sample(
        logits.to(device), records.to(device)
    )
    assert got.tolist() == wanted.tolist()
