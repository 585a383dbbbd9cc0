"""Unsloth saves PEFT's files, but has had two orders for the columns of B in stacked experts.

With E experts of rank R, column j of expert e is column `j * E + e` in PEFT's order, and column
`e * R + j` in the order of Unsloth up to 2026.9.5. The shapes are the same, so only the config can
tell.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from manylora.spec.errors import AdapterError
from manylora.spec.model.names import STACKS

RANK_MAJOR = "rank_major"  # PEFT's order
GROUPED_BY_EXPERT = "grouped_by_expert"
_UNSTATED = "unstated"


class _Parameter(msgspec.Struct):
    layout: str | None = msgspec.field(name="lora_B_layout", default=None)


class _Detail(msgspec.Struct):
    parameters: dict[str, _Parameter] = {}


class _Marker(msgspec.Struct):
    """What Unsloth adds to a config, either at its top or in its `auto_mapping`."""

    layout: str | None = msgspec.field(name="lora_B_layout", default=None)  # for all parameters
    detail: _Detail | None = msgspec.field(name="unsloth_fused_expert_lora", default=None)
    unsloth_fixed: Any = None  # true in all that Unsloth has saved


def expert_b_layouts(fields: Mapping[str, Any]) -> dict[str, str]:
    """The order of B's columns, by the name of the stacked parameter. PEFT's files give none."""
    auto_mapping = fields.get("auto_mapping")
    try:
        top = msgspec.convert(fields, _Marker)
        nested = msgspec.convert(auto_mapping if isinstance(auto_mapping, dict) else {}, _Marker)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise AdapterError(f"the config holds a wrong value: {error}.") from error
    for marker in (top, nested):
        if marker.detail and marker.detail.parameters:
            usual = top.layout or marker.layout or _UNSTATED
            return {name: each.layout or usual for name, each in marker.detail.parameters.items()}
        if marker.layout:
            return dict.fromkeys(STACKS, marker.layout)
    return dict.fromkeys(STACKS, _UNSTATED) if nested.unsloth_fixed else {}


def is_grouped_by_expert(layouts: Mapping[str, str], parameter: str) -> bool:
    """Whether a stack's B has Unsloth's older order. Refuses if the config leaves that open."""
    layout = layouts.get(parameter, RANK_MAJOR)
    if layout == _UNSTATED:
        raise AdapterError(
            "Unsloth saved these stacked experts without saying in which order lora_B has its "
            f'columns. Add "lora_B_layout": "{GROUPED_BY_EXPERT}" to the config if Unsloth '
            "2026.9.5 or older trained them on Qwen3-MoE, Mixtral or DeepSeek-V3 without "
            f'UNSLOTH_MOE_LORA_MERGED=1, and otherwise "lora_B_layout": "{RANK_MAJOR}".'
        )
    if layout not in (RANK_MAJOR, GROUPED_BY_EXPERT):
        raise AdapterError(
            f"Unsloth's lora_B_layout for {parameter} is {layout!r:.40}, and only {RANK_MAJOR!r} "
            f"and {GROUPED_BY_EXPERT!r} can be read. Merge the trained model with Unsloth's "
            "save_pretrained_merged(), and serve that model."
        )
    return layout == GROUPED_BY_EXPERT
