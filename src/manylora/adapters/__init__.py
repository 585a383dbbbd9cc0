"""Adapters: from a trainer's files to one canonical form, and from there to pages of the pool."""
