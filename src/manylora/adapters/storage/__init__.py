"""Where adapters' files are: their sources, the server's own copies, and the state directory."""
