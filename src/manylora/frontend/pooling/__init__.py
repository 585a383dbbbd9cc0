"""Requests that are answered with vectors: which head they use, their tokens, and their results."""
