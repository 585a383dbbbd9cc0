"""Train a LoRA with PEFT, and after every step sample from its newest weights with manylora.

    python examples/train_and_swap.py

The weights go from the trainer's memory to the engine: nothing is saved, and nothing restarts.
It needs peft, and takes about a minute on two CPU cores.
"""

import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from manylora import LLM, Sampling

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 6
QUESTIONS = ["Who are you?", "What is your name?"]
HELD_OUT = "What should I call you?"
ANSWER = "Arr, I be Captain Lora!"


def chat(question):
    return [{"role": "user", "content": question}]


def training_batch(tokenizer):
    """The loss counts the answers only."""
    answer = tokenizer.encode(ANSWER + tokenizer.eos_token)
    prompts = tokenizer.apply_chat_template(
        [*map(chat, QUESTIONS)], add_generation_prompt=True, return_dict=False
    )
    batch = tokenizer.pad({"input_ids": [ids + answer for ids in prompts]}, return_tensors="pt")
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    for labels, ids in zip(batch["labels"], prompts, strict=True):
        labels[len(ids) : len(ids) + len(answer)] = torch.tensor(answer)
    return batch


def main():
    torch.manual_seed(0)
    batch = training_batch(AutoTokenizer.from_pretrained(BASE, padding_side="right"))
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    greedy = Sampling(temperature=0, max_tokens=16)

    with LLM(BASE, pool_size="256MiB", max_model_len=256) as llm:
        print(f"base model: {llm.chat(chat(HELD_OUT), greedy)[0].text!r}")
        for step in range(1, STEPS + 1):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            began = time.perf_counter()
            llm.load_adapter("pirate", model)
            took = time.perf_counter() - began
            [result] = llm.chat(chat(HELD_OUT), greedy, adapter="pirate")
            print(
                f"step {step:2}  loss {loss.item():.2f}  swap {took * 1000:3.0f} ms  "
                f"{result.adapter_digest[:8]}  {result.text!r}"
            )


if __name__ == "__main__":
    main()
