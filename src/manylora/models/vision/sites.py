"""The linear layers of a vision tower's blocks, for the families' towers to share.

A *site* is one linear layer as a tensor-parallel rank runs it, and `make` makes this rank's. Its
*role* is the short name by which the tower looks it up, such as "0.qkv" or "0.down" in block 0.
"""

from manylora.spec.model.shards import Cut, Roles, SiteMaker
from manylora.spec.model.vision import Vision


def head_dimensions(vision: Vision, make: SiteMaker) -> Cut:
    """The outputs of q, k or v, divided over the ranks by whole heads."""
    my_heads, _ = make.shard.heads(vision.heads, vision.heads)
    return Cut(vision.heads, my_heads).times(vision.head_dim)


def gated_block_sites(
    vision: Vision, make: SiteMaker, blocks: str, qkv_bias: bool, bias: bool
) -> Roles:
    """The sites of blocks with `attn.qkv`, `attn.proj` and a gated MLP, by role.

    `blocks` is the name of their module list. `bias` applies to all linear layers but `attn.qkv`.
    """
    heads = head_dimensions(vision, make)
    width = make.mlp_width(vision.intermediate)
    hidden = vision.hidden
    roles = {}
    for i in range(vision.layers):
        attention = f"{blocks}.{i}.attn"
        mlp = f"{blocks}.{i}.mlp"
        qkv = dict.fromkeys("qkv", heads)
        gate_up = {f"{mlp}.gate_proj": width, f"{mlp}.up_proj": width}
        roles[f"{i}.qkv"] = make.column_parallel(hidden, qkv, qkv_bias, fused=f"{attention}.qkv")
        roles[f"{i}.o"] = make.row_parallel(f"{attention}.proj", heads, hidden, bias)
        roles[f"{i}.up"] = make.column_parallel(hidden, gate_up, bias)
        roles[f"{i}.down"] = make.row_parallel(f"{mlp}.down_proj", width, hidden, bias)
    return roles
