"""One name for each module, however a checkpoint or an adapter spells it."""

import re

_RENAMES = [
    (re.compile(old), new)
    for old, new in (
        (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
        (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
        (r"^(visual|vision_model|connector|vision_tower|multi_modal_projector)\.", r"model.\1."),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
        (r"\.mlp\.input_linear\.", ".mlp.experts.gate_up_proj."),
        (r"\.mlp\.output_linear\.", ".mlp.experts.down_proj."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.w2\.", ".down_proj."),
    )
]
TOWER = ("model.visual.", "model.vision_model.", "model.connector.")
UNSERVED_TOWER = ("model.vision_tower.", "model.multi_modal_projector.")  # Gemma 3's
ROUTER, ROUTED, CHOICE_BIAS = ".mlp.gate", ".mlp.experts.", "e_score_correction_bias"
#: A parameter that holds all experts, and the modules whose outputs follow each other in it.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def canonical(name: str) -> str:
    """Of a tensor or a module."""
    name += "."
    for old, new in _RENAMES:
        name = old.sub(new, name)
    return name[:-1]
