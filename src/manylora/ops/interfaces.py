"""The kinds of op that every back end implements.

A *row* is one token of a step, padding included. A *site* is a linear layer, and its *slices* are
the modules fused in it, such as q, k and v. Activations are contiguous and have the back end's
`activation_dtype`, unless a method says otherwise. On a GPU no op that takes a `Batch` or a
`Pending` waits for the device, so a CUDA graph can capture them all.

A `Pending` is a site's output that may still lack its LoRA term and bias; the op that reads it adds
them. An adapter's *directory* is its table of contents in device memory, with an entry for each
site and each norm.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from manylora.ops.batch import Batch, GraphKey, Ints, Spans
from manylora.ops.quantized import ActivationQuant, Quantized
from manylora.ops.types import (
    Activation,
    GroupNormWeights,
    LinearAttentionWeights,
    PackedWeight,
    Pending,
    QuantizedInput,
    Rotation,
    Routes,
)
from manylora.spec.model import ExpertsSpec, GateFunction
from manylora.spec.model.shards import Site

T = TypeVar("T")


class WorkLists(ABC):
    """Plans a step on the host, once for all layers, as int32 lists that kernels read."""

    @abstractmethod
    def capacity(self, key: GraphKey) -> dict[str, int]:
        """Return the most words in each list of a step with this key, the longest list last.

        The lists lie in this order in one buffer, which is copied to the device only up to its last
        used word. So the unused capacity of the last list is never copied.
        """

    @abstractmethod
    def build(self, key: GraphKey, spans: Spans) -> dict[str, Ints]:
        """Return the lists. They reach the device as `Batch.work_lists`, at their full capacity.

        Words past the end of a shorter list hold anything.
        """


class LinearOps(ABC):
    """GEMMs with the base model's weights."""

    @abstractmethod
    def pack(self, matrix: Tensor, logits: bool = False) -> PackedWeight:
        """Prepare a dense weight, [outputs, inputs], for `matmul`.

        If its products are `logits`, they keep the whole precision of the activations.
        """

    @abstractmethod
    def matmul(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Return `x @ weight.T`: [rows, inputs] to [rows, outputs]."""

    @abstractmethod
    def pack_quantized(
        self, matrix: Quantized, logits: bool = False
    ) -> tuple[PackedWeight, ActivationQuant | None]:
        """Prepare a weight for `matmul_quantized`, and say how that will quantize its inputs."""

    @abstractmethod
    def matmul_quantized(
        self,
        x: Tensor,
        weight: PackedWeight,
        quant: ActivationQuant | None,
        quantized_x: QuantizedInput | None,
    ) -> Tensor:
        """Return `x @ weight.T`, for a `weight` and a `quant` from `pack_quantized`.

        `quantized_x` is x under `quant`, if the op before has made that already.
        """


class LoraOps(ABC):
    """Adds each row's adapters to a linear layer."""

    @abstractmethod
    def project(
        self,
        x: Tensor,
        base: Callable[[Tensor], Tensor],
        site: Site,
        bias: Tensor | None,
        batch: Batch,
    ) -> Pending:
        """Run the linear layer `base(x) + bias`, with each row's adapters.

        x is [rows, inputs], or at the embedding token ids [rows]. `base` is a function so that the
        back end can start the LoRA kernels first, and have them run beside it.
        """

    @abstractmethod
    def resolve(self, pending: Pending) -> Tensor:
        """Finish an output, and return it: [rows, outputs]."""

    @abstractmethod
    def add_head_terms(
        self, x: Tensor, out: Tensor, site: Site, start: int, transposed: bool, batch: Batch
    ) -> None:
        """Add to `out` the LoRA term of MLA's absorbed `kv_b_proj`, head by head.

        Each head has an equal share of B's outputs, and uses `width` of them from `start` on.
        For values, x is [rows, heads, latent], `out` is [rows, heads, width] and the term is
        `x @ A.T @ B.T`. For queries (`transposed`), the shapes are swapped and it is `x @ B @ A`.
        Only x's last dimension need be contiguous. The batch must have adapters.
        """


class NormOps(ABC):
    @abstractmethod
    def add_norm(
        self,
        pending: Pending,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        entry: int = 0,
        quant: ActivationQuant | None = None,
    ) -> tuple[Activation, Tensor]:
        """Add an output to the residual stream, and return the sum's RMSNorm and the sum.

        All are [rows, hidden], and the sum may overwrite `residual`. `weight` is [hidden]; a row
        whose adapter has a weight in its directory's `entry` takes that instead. `quant` is the
        activation quantization of the next linear layer, which the back end may do on the way.
        """

    @abstractmethod
    def group_norm(
        self,
        x: Tensor,
        norm: GroupNormWeights,
        batch: Batch,
        squares: Tensor | None = None,
        quant: ActivationQuant | None = None,
    ) -> Activation:
        """Return the RMSNorm of each group of x, [rows, this rank's columns], as Mamba-2 needs.

        If x is only a part of a group, `squares` is the whole group's sum of squares: float32
        [rows]. Adapters' weights and `quant` are as in `add_norm`.
        """


class ActivationOps(ABC):
    @abstractmethod
    def gate_mul(
        self,
        pending: Pending,
        function: GateFunction = "silu",
        quant: ActivationQuant | None = None,
    ) -> Activation:
        """Join gate and up by `function`: [rows, 2 * width], gate first, to [rows, width].

        At a site of experts there is a row for each token and each of its experts. `quant` is as in
        `NormOps.add_norm`.
        """

    @abstractmethod
    def relu_squared(self, pending: Pending, quant: ActivationQuant | None = None) -> Activation:
        """Return `relu(up) ** 2`, for an MLP without a gate. Otherwise it is as `gate_mul`."""

    @abstractmethod
    def gate_heads(self, x: Tensor, qkv: Pending, head_dim: int) -> Tensor:
        """Return `x * sigmoid(gate)` for attention's result x, [rows, heads * head_dim].

        The first slice of `qkv` is [rows, heads, query or gate, head_dim]. x may be overwritten.
        """

    @abstractmethod
    def add_gated(self, total: Tensor, x: Pending, gate: Pending) -> Tensor:
        """Return `total + x * sigmoid(gate)`, [rows, width]. `total` may be overwritten.

        This adds a gated shared expert's output, x, to the routed experts' `total`. A row's gate is
        its first column of `gate`, which is padded to 16.
        """


class AttentionOps(ABC):
    """Paged attention: MHA, GQA, and MLA (one KV head, whose key is its value)."""

    @abstractmethod
    def rotate_store(self, pending: Pending, rotation: Rotation, layer: int) -> Tensor:
        """Rotate queries and keys, write keys and values to the cache, and return the queries.

        `pending` is [rows, (heads + 2 * KV heads) * dim] in the order q, k, v; for MLA it has no v.
        A layer that reads another's cache has q alone, and writes nothing.

        The result is [rows, heads, dim]. For adapters' weights to replace `rotation.norms`,
        `pending` must come straight from `LoraOps.project`.
        """

    @abstractmethod
    def attend(
        self,
        q: Tensor,
        layer: int,
        window: int | None,
        batch: Batch,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
        lookahead: Tensor | None = None,
    ) -> Tensor:
        """Run causal attention: [rows, heads, dim] to [rows, heads * dim].

        This step's keys must be in the cache. A token sees `window` tokens, itself included.
        `scale` defaults to `dim ** -0.5`. For MLA, each head's first (RoPE) dimensions belong to
        the key alone, and hold anything in the result.

        With a `soft_cap`, each scaled score s becomes `soft_cap * tanh(s / soft_cap)`. `sinks` is
        float32 [heads]: one more score in each head's softmax, whose value is zero.

        `lookahead` is int32 [rows]: each row also sees so many of the rows that follow it, all of
        which are in its own chunk. The window bounds only how far back it sees. This is for models
        in which an image's tokens attend to each other in both directions.
        """


class RecurrentOps(ABC):
    """Blocks that carry a state from token to token, between their projections.

    Each sequence continues from its source state in `Batch.state_pages`, or from zeros if it has
    none, and the op writes all of this layer's part of its destination state. If the two differ,
    the source stays as it is. No sequence's source may be another's destination.
    """

    @abstractmethod
    def linear_attention(
        self, qkv: Pending, gates: Pending, weights: LinearAttentionWeights, layer: int
    ) -> Tensor:
        """Run a delta net or Mamba-2 from its convolution to its gate: [rows, heads * value_dim].

        `weights.spec.columns` says where in the two projections' outputs each input is. They may be
        one and the same. A delta net's result is normed, and Mamba-2's is still to be.
        """

    @abstractmethod
    def short_conv(self, pending: Pending, conv: Tensor, layer: int) -> Tensor:
        """Return `C * convolution(B * x)`: [rows, (B, C or x) * channels] to [rows, channels].

        This is LFM2's gated convolution, whose input projection gives B, C and x. `conv` is float32
        [taps + 1, channels]: the taps, oldest first, and then the bias.
        """


class ExpertOps(ABC):
    """A mixture of experts. A *pair* is a row and one of its top-k experts.

    Outputs stay in the order of the pairs. With expert parallelism a rank has only the *local*
    experts `site.experts`, and the outputs of other experts' pairs mean nothing.
    """

    def run_both(
        self, routed: Callable[[], Tensor], shared: Callable[[], T], batch: Batch
    ) -> tuple[Tensor, T]:
        """Run the routed experts and the shared ones, which a GPU may do side by side.

        `routed` may run in a second CUDA stream. So it must call no linear layer, whose scratch
        memory `shared` is using, and start no collective.
        """
        return routed(), shared()

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor | None, spec: ExpertsSpec, batch: Batch) -> Routes:
        """Choose each row's experts from the router's logits, [rows, experts].

        `bias`, [experts], is added to the scores to choose the experts but not to weigh them.
        """

    @abstractmethod
    def sort(self, routes: Routes, site: Site) -> Routes:
        """Return the routes with each local expert's pairs listed, as `grouped_matmul` needs."""

    @abstractmethod
    def pack(
        self, matrices: Sequence[Tensor | Quantized]
    ) -> tuple[PackedWeight, ActivationQuant | None]:
        """Prepare one projection of all local experts, each [outputs, inputs].

        The second result is the activation quantization that the op before may do on the way.
        """

    @abstractmethod
    def grouped_matmul(
        self,
        x: Activation,
        weight: PackedWeight,
        bias: Tensor | None,
        routes: Routes,
        site: Site,
        batch: Batch,
    ) -> Tensor:
        """Multiply each pair's input by its expert, LoRA included: [pairs, outputs].

        x is [rows, inputs], shared by a row's pairs, or [pairs, inputs]. `bias` is
        [local experts, outputs].
        """

    @abstractmethod
    def combine(self, y: Tensor, routes: Routes, site: Site) -> Tensor:
        """Sum each row's local pairs with the router's weights: [pairs, width] to [rows, width]."""


class SamplingOps(ABC):
    @abstractmethod
    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        """Choose a token for each row of `logits`, [rows, vocabulary], which may be strided.

        `params` is int32 [rows, PARAM_WORDS], as `sampling_params.py` defines it. The result is
        int32 [rows], with -1 where the logits hold a NaN or have no finite maximum.
        """
