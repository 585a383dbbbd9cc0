"""The JSON files in a model's folder."""

import json
from pathlib import Path
from typing import Any

from manylora.spec.errors import ModelError

# Where older GPTQ and AWQ saves, and ModelOpt, keep what others put in config.json.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return content
