"""Which version of an adapter each name points to."""
