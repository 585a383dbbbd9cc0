"""The parts that models are made of. None knows of adapters or CUDA graphs; the ops do."""
