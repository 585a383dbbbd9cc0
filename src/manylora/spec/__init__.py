"""Plain data that crosses the borders between packages and processes."""
