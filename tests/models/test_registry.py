"""A family lives in one place."""

import ast
import re
from pathlib import Path

import manylora
from manylora.models.registry import all_families

SOURCE = Path(manylora.__file__).parent
# The benchmark's shapes are configs of published models, which have to name their families.
MAY_NAME_THEM = SOURCE / "models/families", SOURCE / "bench/shapes.py"
# Formats of tool calls and reasoning are named after models too, as the rivals' flags name them.
CHAT_FORMATS = SOURCE / "frontend" / "structured" / "formats"


def test_no_other_file_names_a_model_type():
    names = re.compile("|".join(all_families()))
    found = set()
    for path in SOURCE.rglob("*.py"):
        if not any(path.is_relative_to(place) for place in (*MAY_NAME_THEM, CHAT_FORMATS)):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Constant) and names.fullmatch(str(node.value)):
                    found.add(node.value)
    assert found <= {"mistral"}  # also the name of a format of tool calls
