"""From a base model's files to tensors."""
