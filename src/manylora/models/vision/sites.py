"""The linear layers of a vision tower's blocks. Their roles are like "0.qkv" and "0.down"."""

from manylora.spec.model.shards import Cut, Roles, SiteMaker
from manylora.spec.model.vision import Vision


def head_dimensions(vision: Vision, make: SiteMaker) -> Cut:
    """The outputs of q, k or v, divided over the ranks by whole heads."""
    my_heads, _ = make.shard.heads(vision.heads, vision.heads)
    return Cut(vision.heads, my_heads).times(vision.head_dim)


def gated_block_sites(
    vision: Vision, make: SiteMaker, blocks: str, qkv_bias: bool, bias: bool
) -> Roles:
    """For blocks with `attn.qkv`, `attn.proj` and a gated MLP, in the module list `blocks`."""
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
