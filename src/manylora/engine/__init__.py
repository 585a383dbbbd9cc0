"""The loop that plans, runs and commits steps, its process, and the way to talk to it."""
