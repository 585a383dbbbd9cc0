"""Three adapters and their base model answer in one batch."""

import os
import shlex
import sys
from pathlib import Path

from manylora import LLM, Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent / "adapters"
ADAPTERS = {name: os.path.relpath(FOLDER / name) for name in ("sql", "json", "shout")}
QUESTIONS = [
    (None, "What is the capital of France?"),
    ("sql", "How many orders have a total above 100?"),
    ("sql", "What are the top 5 products by price?"),
    ("json", "Maria is 34 and lives in Lyon."),
    ("shout", "Maria is 34 and lives in Lyon."),
]

print(f"Loading {MODEL} (270 MB, downloaded once) and {len(ADAPTERS)} adapters...", flush=True)
with LLM(MODEL, adapters=ADAPTERS, pool_size="512MiB") as llm:
    results = llm.chat(
        [[{"role": "user", "content": question}] for _, question in QUESTIONS],
        Sampling(temperature=0, max_tokens=32),
        adapter=[name for name, _ in QUESTIONS],
    )

print("\nOne batch:\n")
for (name, question), result in zip(QUESTIONS, results, strict=True):
    print(f"  {name or 'base':<6} {question}\n  {'':<6} -> {result.text}")

program = Path(sys.executable).with_name("manylora")
command = shlex.quote(os.path.relpath(program)) if program.exists() else "manylora"
flags = "".join(f" \\\n    --lora {shlex.quote(f'{n}={path}')}" for n, path in ADAPTERS.items())
print(f"""
To serve the same over OpenAI's API:

  {command} serve {MODEL}{flags}

  curl http://127.0.0.1:8000/v1/chat/completions -H 'Content-Type: application/json' -d '{{
    "model": "sql", "temperature": 0,
    "messages": [{{"role": "user", "content": "Which hotels have a rating below 3?"}}]}}'
""")
