"""`manylora verify`: holds the engine's log-probabilities against transformers and PEFT's."""
