"""Serve thousands of LoRA adapters on one base model, in one batch."""
