"""vLLM's routes that answer with vectors: embeddings, classes and scores."""
