"""Structured output in the engine: which tokens a grammar allows next."""
