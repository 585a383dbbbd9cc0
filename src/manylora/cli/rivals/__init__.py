"""The launch flags of SGLang, vLLM and LoRAX, rewritten to ours before typer sees them."""
