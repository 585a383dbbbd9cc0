"""Makes layers out of sites and a checkpoint's tensors."""

from functools import cached_property

import torch
from torch import Tensor

from manylora.checkpoint.files import Tensors
from manylora.layers.blocks import AddNorm, Attention, Embedding, GatedMLP, Linear
from manylora.layers.experts import MixtureOfExperts, Stack
from manylora.layers.latent import LatentAttention
from manylora.layers.reader import Reader
from manylora.layers.rotary import Angles
from manylora.layers.weights import LookupWeight
from manylora.ops.backend import Backend
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.types import GateFunction, Rotation
from manylora.parallel.group import Group
from manylora.spec.errors import ModelError
from manylora.spec.model import Latent, ModelSpec
from manylora.spec.shards import Run, Site
from manylora.spec.sites import EMBEDDING, HEAD


class Builder:
    def __init__(
        self, model: ModelSpec, tensors: Tensors, ops: Backend, group: Group | None = None
    ) -> None:
        self.model, self.ops, self._reader = model, ops, Reader(tensors, ops)
        self.group = group

    @cached_property
    def angles(self) -> Angles:
        return Angles(self.model.rope, self.ops.config.limits, self.ops.config.device)

    @cached_property
    def _local_angles(self) -> Angles:
        rope = self.model.local_rope
        return Angles(rope, self.ops.config.limits, self.ops.config.device) if rope else self.angles

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._reader.read([(name, shape, Run.whole(shape[0]))], *map(Run.whole, shape[1:]))

    def linear(self, site: Site) -> Linear:
        parts = [(f"{part.module}.bias", part.shape[:1], part.outputs) for part in site.slices]
        bias = self._reader.read(parts) if site.bias else None
        return Linear(self.ops, site, self._reader.weight(site), bias if site.shifts else None)

    def embedding_and_head(self) -> tuple[Embedding, Linear]:
        sites, reader, shape = (
            self.ops.config.sites,
            self._reader,
            (self.model.vocab, self.model.hidden),
        )
        table = reader.read(
            [(f"{EMBEDDING}.weight", shape, sites.embedding.inputs)], sites.head.inputs
        )
        head: Tensor | Quantized = table
        # Like transformers, go by a stored head even where the config says that it is tied.
        if not self.model.tied or reader.tensors.has_matrix(HEAD):
            [head] = reader.matrices(sites.head)
            head = table if isinstance(head, Tensor) and torch.equal(head, table) else head
        return (
            Embedding(self.ops, sites.embedding, LookupWeight(table)),
            Linear(self.ops, sites.head, reader.keep(head, logits=True)),
        )

    def norm(
        self, path: str, input_quant: ActivationQuant | None = None, eps: float = 0
    ) -> AddNorm:
        index = self.ops.config.sites.norms[path].index
        return AddNorm(
            self.ops, self.group, self._gains(path), eps or self.model.norm_eps, index, input_quant
        )

    def attention(self, layer: int) -> Attention | LatentAttention:
        model, sites, path = (
            self.model,
            self.ops.config.sites.layers[layer],
            f"model.layers.{layer}.self_attn",
        )
        window, norms, entry = model.windows[layer], None, 0
        if model.qk_norm:
            norms = torch.stack([self._gains(f"{path}.{x}_norm") for x in "qk"])
            entry = self.ops.config.sites.norms[f"{path}.q_norm"].index
        table = (self._local_angles if window else self.angles).table
        rotation = Rotation(table, model.rope.interleaved, norms, model.norm_eps, entry)
        if model.latent:
            return self._latent(layer, path, model.latent, rotation)
        qkv, out = self.linear(sites["qkv"]), self.linear(sites["o"])
        return Attention(self.ops, qkv, out, rotation, layer, window, model.attention_scale)

    def mlp(self, layer: int) -> GatedMLP | MixtureOfExperts:
        sites, how, dense = self.ops.config.sites.layers[layer], self.model.experts, None
        function: GateFunction = "gelu_tanh" if self.model.gelu else "silu"
        if "down" in sites:
            gate_up, down = self.linear(sites["gate_up"]), self.linear(sites["down"])
            dense = GatedMLP(self.ops, gate_up, down, function)
        if how is None or "router" not in sites:
            assert dense
            return dense
        name = f"model.layers.{layer}.mlp.gate.e_score_correction_bias"
        bias = self._reader.floats(name, how.count) if how.biased else None
        first, second = (
            Stack(self.ops, site, *self.ops.experts.pack(self._reader.experts(site, how.count)))
            for site in (sites["experts_gate_up"], sites["experts_down"])
        )
        return MixtureOfExperts(
            self.ops,
            self.group,
            how,
            self.linear(sites["router"]),
            bias,
            first,
            second,
            function,
            dense,
        )

    def finish(self) -> None:
        if unread := self._reader.tensors.unread():
            raise ModelError(
                f"the checkpoint holds {unread[0]} ({len(unread)} such tensors in all), which a "
                f"{self.model.family} model with this config.json does not use."
            )

    def _latent(self, layer: int, path: str, sizes: Latent, rotation: Rotation) -> LatentAttention:
        ops, sites, compress = self.ops, self.ops.config.sites.layers[layer], None
        q, [kv_b] = self.linear(sites["q"]), self._reader.matrices(sites["kv_b"])
        if sizes.query_rank:
            norm = self.norm(f"{path}.q_a_layernorm", q.weight.input_quant, sizes.norm_eps)
            compress = self.linear(sites["q_a"]), norm
        kv_b = kv_b.dequantize() if isinstance(kv_b, Quantized) else kv_b
        return LatentAttention(
            ops,
            sizes,
            compress,
            q,
            self.linear(sites["kv_a"]),
            self.norm(f"{path}.kv_a_layernorm", None, sizes.norm_eps),
            sites["kv_b"],
            kv_b.to(ops.config.device, ops.activation_dtype).unflatten(
                0, (ops.config.sites.heads, -1)
            ),
            self.linear(sites["o"]),
            rotation,
            layer,
            self.model.attention_scale,
        )

    def _gains(self, path: str) -> Tensor:
        """In float32 where 16 bits would lose some: Gemma stores them less 1."""
        gains = self._reader.floats(f"{path}.weight", self.ops.config.sites.norms[path].size)
        offset = self.model.norm_offset
        return gains + offset if offset else gains.to(self.ops.activation_dtype)
