"""Estimates what checking drafts costs, by rule from the model's shapes and the kind of device.

A *draft* is a guessed token, which gets a row of its own in a decode step. Such a step mostly reads
weights, and a further row shares that work. It adds its own arithmetic, its own pass over the KV
cache, the experts that it is routed to, and a recurrent state.
"""

from typing import NamedTuple

import torch

from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.model import LatentAttentionSpec, ModelSpec
from manylora.spec.model.sites import Sites
from manylora.spec.pages import PageLayout
from manylora.spec.plan import MAX_DRAFTS, DraftCosts

_MOST_ROWS = 64  # beyond these, a GPU's products are no longer bound by reading the weights


class _Speeds(NamedTuple):
    """Of a typical device. Only the ratios between the resulting times matter."""

    bytes: float  # read in a second
    products: float  # of a weight and an input, in a second
    layer_seconds: float  # that launches add to each layer
    wait_seconds: float  # for which the device idles if a step's tokens are read before the next


_GPU = _Speeds(bytes=3.5e12, products=4e14, layer_seconds=3e-5, wait_seconds=4e-4)
_CPU = _Speeds(bytes=2e10, products=6e10, layer_seconds=2e-4, wait_seconds=0)
_HOST_SECONDS = 4e-5  # to guess one draft, and to plan and sample its row


def draft_costs(
    model: ModelSpec, sites: Sites, layout: PageLayout, device: torch.device, step_tokens: int
) -> DraftCosts:
    """The seconds by which the scheduler judges whether a draft pays for its row.

    `sites` are this rank's linear layers, and `step_tokens` is the most rows in any step.
    """
    speeds = _GPU if device.type == "cuda" else _CPU
    shared_weights = len(sites.head.inputs) * sites.head.bounds[-1]  # that all rows read together
    routed_weights = 0.0  # of the experts that one row takes
    for layer in sites.layers:
        for site in layer.values():
            weights = len(site.inputs) * site.bounds[-1]
            if site.experts and model.experts:
                share = model.experts.per_token / model.experts.count
                routed_weights += weights * len(site.experts) * share
            else:
                shared_weights += weights

    # A quantized model is taken as one of 8 bits. A CPU keeps its weights in 16 either way.
    weight_bytes = 1 if model.quantization and device.type == "cuda" else 2
    state_bytes = 2 * layout.state_pages * layout.page_bytes  # it is read and written
    row_bytes = routed_weights * weight_bytes + state_bytes
    row_products = shared_weights + routed_weights
    growing_pages = sum(group.pages_per_block for group in layout.groups if group.window is None)
    launch_seconds = len(sites.layers) * speeds.layer_seconds
    return DraftCosts(
        most_rows=min(_MOST_ROWS, step_tokens),
        fewest_rows=1 + MAX_DRAFTS if _sums_follow_rows(model, layout, device) else 1,
        step=shared_weights * weight_bytes / speeds.bytes + launch_seconds,
        wait=speeds.wait_seconds,
        row=row_bytes / speeds.bytes + row_products / speeds.products + _HOST_SECONDS,
        key=growing_pages * layout.page_bytes / BLOCK_TOKENS / speeds.bytes,
    )


def _sums_follow_rows(model: ModelSpec, layout: PageLayout, device: torch.device) -> bool:
    """Whether a small step on a GPU runs kernels of torch's, which it chooses by the row count.

    Those round differently, so adding drafts to a step would change even a lone request's logits.
    To prevent that, every decode step is then padded to the rows of a sequence with all its drafts.
    """
    if device.type != "cuda":
        return False
    from manylora.ops.cuda.tuning import Tuning  # here, since it needs Triton

    dtype = torch.float32 if layout.item_bytes == 4 else torch.float16
    uses_cublas = Tuning.of(device, dtype).matmul(1, model.hidden, model.hidden) is None
    has_mla = any(isinstance(each, LatentAttentionSpec) for each in model.attentions.values())
    return uses_cublas or has_mla or model.traced is not None
