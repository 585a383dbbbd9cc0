"""How the ranks of one engine follow rank 0, and end together when one of them fails."""
