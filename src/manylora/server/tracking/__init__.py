"""What the server keeps about each open request: its place in the queue, and its log line."""
