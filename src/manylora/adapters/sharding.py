"""Cuts out one rank's share of an adapter, so that a rank is sent no more than it keeps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Rows
from manylora.adapters.pacing import paced
from manylora.spec.shards import Run, Site, Slice
from manylora.spec.sites import Sites


def share(adapter: Adapter, sites: Sites) -> Adapter:
    """`Packing` makes of it, with `within_share(sites)`, what it makes of the whole."""

    @cache  # tied ends have the same rows
    def own_rows(ids: Tensor, values: Tensor, tokens: Run) -> Rows:
        first, end = torch.searchsorted(ids, torch.tensor([tokens.start, tokens.stop])).tolist()
        return Rows(ids[first:end] - tokens.start, values[first:end])

    part = Adapter(adapter.digest, {}, norms=adapter.norms, vocab=adapter.vocab)
    for site in paced(sites):
        for module in dict.fromkeys(each.module for each in site.slices):
            outputs = [each.outputs for each in site.slices if each.module == module]
            if lora := adapter.modules.get(module):
                if site.experts is not None:
                    lora = lora.of_experts(site.experts.start, site.experts.stop)
                a, b = _columns(lora.a, [site.inputs]), _columns(lora.b, outputs)
                part.modules[module] = replace(lora, a=a, b=b)
            for whole, cut in ((adapter.gains, part.gains), (adapter.shifts, part.shifts)):
                if module in whole:
                    cut[module] = _columns(whole[module], outputs)
            if rows := adapter.rows.get(module):
                tokens = outputs[0] if site is sites.head else site.inputs
                part.rows[module] = own_rows(rows.ids, rows.values, tokens)
    return part


def within_share(sites: Sites) -> Sites:
    """The same sites, with their runs counted in a share."""

    def move(site: Site) -> Site:
        experts = None if site.experts is None else site.experts.at(0)
        return replace(site, slices=tuple(slices(site)), inputs=site.inputs.at(0), experts=experts)

    def slices(site: Site) -> Iterator[Slice]:
        starts: dict[str, int] = {}
        for each in site.slices:
            yield replace(each, outputs=(run := each.outputs.at(starts.get(each.module, 0))))
            starts[each.module] = run.stop

    return sites.map(move)


def _columns(tensor: Tensor, runs: list[Run]) -> Tensor:
    return torch.cat([tensor[..., run.start : run.stop] for run in runs], -1)
