"""One file for each family: how to read its config, its tensors' names, and its layer.

Each lists its model types in `FAMILIES`, where `registry.py` finds them. Nothing outside this
folder knows a family by name. `docs/models.md` walks through one.
"""
