"""The routes that RL trainers call on a vLLM server: TRL, prime-rl, SkyRL and ART."""
