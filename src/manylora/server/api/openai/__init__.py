"""OpenAI's dialect. `request` and `reply` know nothing of HTTP, and serve JSONL files too."""
