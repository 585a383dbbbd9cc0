"""Reads and writes large JSON without pausing the other requests."""
