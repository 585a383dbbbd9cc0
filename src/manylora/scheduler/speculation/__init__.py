"""Speculative decoding with no draft model: tokens are guessed, and ordinary steps check them."""
