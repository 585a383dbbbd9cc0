"""What each page of the pool holds: blocks of the KV cache, and adapters."""
