"""The model families, and the decoder that runs any of them."""
