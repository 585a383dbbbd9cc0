"""What the server counts, and how `/metrics` shows it."""
