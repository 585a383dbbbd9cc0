"""From the files that trainers save to the one canonical form of an adapter."""
