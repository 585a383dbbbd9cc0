"""Puts what the vision tower makes of images in the place of their tokens' embeddings."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from manylora.checkpoint.files import Tensors
from manylora.layers.blocks import all_reduced
from manylora.layers.builder import Builder
from manylora.models.vision import make_tower
from manylora.ops.batch import Batch
from manylora.ops.reference.backend import ReferenceBackend
from manylora.ops.types import Pending
from manylora.runner.batches import Adapters, host_only_batch, upload
from manylora.spec.messages import Image, Request
from manylora.spec.pages import ceil_div
from manylora.spec.plan import Chunk

_CACHED_TOKENS = 2**15  # of features
_AXES = 3


class Images:
    """The tower runs before the step's graph, in plain torch: its shapes are each image's own."""

    def __init__(self, build: Builder, tensors: Tensors) -> None:
        ops, model = build.ops, build.model
        self._ops, self._vision = ops, model.vision
        self._group = build.group
        # On a GPU too, the tower's inputs are never quantized.
        config = dataclasses.replace(ops.config, emulate_activation_quant=False)
        tower_ops = ReferenceBackend(config, ops.pool)
        self._tower = make_tower(Builder(model, tensors, tower_ops, build.group))
        self._angles = build.angles if model.rope.axes else None
        self._cache: OrderedDict[object, Tensor] = OrderedDict()
        rows = ops.config.limits.tokens
        self._features = torch.zeros(
            rows, model.hidden, dtype=ops.activation_dtype, device=ops.config.device
        )
        self._words = torch.zeros(rows, 1 + _AXES, dtype=torch.int64, device=ops.config.device)
        self.encoded = 0

    def fill(self, chunks: Sequence[Chunk], requests: dict[int, Request], rows: int) -> None:
        """For each row of a step: whether an image has it, its features, and its positions."""
        words, row = np.zeros((rows, 1 + _AXES), np.int64), 0
        for chunk in chunks:
            request, end = requests[chunk.slot], chunk.start + chunk.count
            if self._angles:
                words[row : row + chunk.count, 1:] = _positions(request, chunk.start, end)
            for image in request.images:
                first, last = max(image.start, chunk.start), min(image.start + image.tokens, end)
                if first < last:
                    here = slice(row + first - chunk.start, row + last - chunk.start)
                    features = self._encode(image, chunk, request)
                    self._features[here] = features[first - image.start : last - image.start]
                    words[here, 0] = 1
            if request.images and chunk.start >= len(request.prompt):  # a slot outlives its request
                requests[chunk.slot] = replace(request, images=())
            row += chunk.count
        self._words[:rows] = upload(words, self._ops.config.device)

    def insert(self, x: Pending, batch: Batch) -> tuple[Pending, Batch]:
        """The part that a graph captures."""
        words, features = self._words[: len(x.base)], self._features[: len(x.base)]
        batch = self._angles.place(words[:, 1:], batch) if self._angles else batch
        joined = features.where(words[:, :1] > 0, all_reduced(self._ops, self._group, x))
        return Pending(joined, x.site, batch, replicated=True), batch

    def rehearse(self) -> None:
        """Take the memory that the largest image needs, with the cache full."""
        assert self._vision
        frames, height, width = self._vision.largest
        unit, full = (
            self._vision.unit,
            self._features.new_empty(_CACHED_TOKENS, self._features.shape[1]),
        )
        # The front refuses an image of more tokens than a sequence holds.
        longest = ceil_div(self._ops.config.limits.length, width // unit) * unit
        shape = frames, min(height, longest) if self._vision.videos else height, width
        self._run(Image("", 0, 0, shape, bytes(3 * int(np.prod(shape)))), ())
        del full

    def _encode(self, image: Image, chunk: Chunk, request: Request) -> Tensor:
        named = zip(request.adapters, chunk.adapters, strict=False)  # none before an invocation
        seeing = {name: adapter for name, adapter in named if adapter.footprint.tower}
        if (key := (image.digest, *seeing)) not in self._cache:
            features = self._run(image, tuple(seeing.values()))
            while (
                self._cache and sum(map(len, self._cache.values())) + len(features) > _CACHED_TOKENS
            ):
                self._cache.popitem(last=False)
            self._cache[key] = features
            self.encoded += 1
        self._cache.move_to_end(key)
        return self._cache[key]

    def _run(self, image: Image, adapters: Adapters) -> Tensor:
        return self._tower(image, partial(host_only_batch, self._ops.config, adapters))


def _positions(request: Request, start: int, end: int) -> np.ndarray:
    """[tokens, axes]"""
    known = np.frombuffer(request.positions, np.int32).reshape(_AXES, -1).T
    later = np.arange(max(start - len(known), 0), end - len(known)) + known.max(initial=-1) + 1
    return np.concatenate([known[start:end], later[:, None].repeat(_AXES, 1)])
