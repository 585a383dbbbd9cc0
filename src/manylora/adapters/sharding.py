"""Cuts out one tensor-parallel rank's *share* of an adapter, so that it is sent no more than that.

A `Site` is one matrix product of the model, and says which runs of the whole module's inputs and
outputs a rank holds. Its *slices* are the parts that it fuses, such as q_proj, k_proj and v_proj.
Besides LoRA, an adapter may have `gains` and `shifts` (one value for each output), and `rows` (of
the embedding or the head, one for each token that it replaces).
"""

from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.adapters.canonical import Adapter, Pause, Rows, never_pause
from manylora.spec.model.shards import Run, Site, Slice
from manylora.spec.model.sites import Sites


def share(adapter: Adapter, sites: Sites, pause: Pause = never_pause) -> Adapter:
    """Return the parts of the adapter that the rank with these sites needs.

    Packing the result with `within_share(sites)` gives the same pages as packing the whole adapter
    with `sites`, except that `task_matrix` is left out. Only rank 0 uses that classifier's or
    embedding's layer, and rank 0 has the whole adapter.

    `pause` is called before each site, so that the engine can hold this work back while it
    launches a step.
    """
    rows_among = cache(_rows_among)  # a tied head and embedding have one `Rows`, and keep one
    part = Adapter(adapter.digest, {}, norms=adapter.norms, vocab=adapter.vocab)
    for site in sites:
        pause()
        # A module that the checkpoint fuses, such as qkv_proj, has several slices in its site.
        for module in dict.fromkeys(each.module for each in site.slices):
            slices = [each for each in site.slices if each.module == module]
            if lora := adapter.modules.get(module):
                if site.experts is not None:
                    lora = lora.of_experts(site.experts.start, site.experts.stop)
                a = lora.a[:, site.inputs.start : site.inputs.stop].contiguous()
                part.modules[module] = replace(lora, a=a, b=_outputs(lora.b, slices))
            if module in adapter.gains:
                part.gains[module] = _outputs(adapter.gains[module], slices)
            if module in adapter.shifts:
                part.shifts[module] = _outputs(adapter.shifts[module], slices)
            if rows := adapter.rows.get(module):
                tokens = slices[0].outputs if site is sites.head else site.inputs
                part.rows[module] = rows_among(rows.ids, rows.values, tokens)
    return part


def within_share(sites: Sites) -> Sites:
    """Return the same sites, with their runs counted from the start of the rank's share."""
    return sites.map(_site_within_share)


def gather(tensor: Tensor, part: Slice) -> Tensor:
    """Prepare a tensor with a column for each of a module's outputs for `part.outputs` to slice.

    Usually it stays as it is. But where a rank holds several separate runs of the outputs, as of
    Mamba-2's in_proj, those runs are put side by side, each padded with zeros to its length.
    """
    if not part.gathered:
        return tensor
    padded = []
    for run in part.gathered:
        columns = tensor[..., run.start : run.stop]
        padded.append(F.pad(columns, (0, len(run) - columns.shape[-1])))
    return torch.cat(padded, -1)


def _site_within_share(site: Site) -> Site:
    slices = []
    ends: dict[str, int] = {}  # in a share, the slices of one module follow each other
    for each in site.slices:
        outputs = each.outputs.at(ends.get(each.module, 0))
        ends[each.module] = outputs.stop
        slices.append(replace(each, outputs=outputs, gathered=()))
    experts = None if site.experts is None else site.experts.at(0)
    return replace(site, slices=tuple(slices), inputs=site.inputs.at(0), experts=experts)


def _rows_among(ids: Tensor, values: Tensor, tokens: Run) -> Rows:
    """The rows of a run of tokens, with their ids counted from its start."""
    first, end = torch.searchsorted(ids, torch.tensor([tokens.start, tokens.stop])).tolist()
    return Rows(ids[first:end] - tokens.start, values[first:end])


def _outputs(tensor: Tensor, slices: list[Slice]) -> Tensor:
    """The columns of these slices of one module, side by side."""
    columns = [gather(tensor, part)[..., part.outputs.start : part.outputs.stop] for part in slices]
    return torch.cat(columns, -1)
