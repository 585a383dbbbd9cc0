"""The side of an engine that runs in the front (the HTTP server or `LLM`): start at `client.py`."""
