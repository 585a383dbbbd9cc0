"""Which version of an adapter each name points to. Start at `registry.py`."""
