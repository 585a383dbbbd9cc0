"""A prompt's pictures and videos, from their sources to pixels."""
