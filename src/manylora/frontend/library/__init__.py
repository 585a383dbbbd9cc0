"""`LLM`, the Python library, and what it needs besides a `Frontend`."""
