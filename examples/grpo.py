"""Train a LoRA with TRL's GRPOTrainer, on rollouts from a manylora server. vLLM is not needed.

    manylora serve HuggingFaceTB/SmolLM2-135M-Instruct &
    python examples/grpo.py capitals &
    python examples/grpo.py digits

The two jobs share the server, each with its own adapter. One is rewarded for writing capital
letters and the other for writing digits, which a CPU can teach in minutes. It needs trl and peft.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from manylora.trl import Rollouts

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: For each job, the characters that it is rewarded for.
WANTED = {"capitals": str.isupper, "digits": str.isdigit}
PROMPTS = [
    f"The {thing} {verb}:"
    for thing in ("sign", "label", "screen", "ticket", "note", "banner", "stamp", "message")
    for verb in ("says", "reads", "shows")
]
ANSWER_TOKENS = 8


class PrintReward(TrainerCallback):
    def __init__(self, job):
        self.job = job

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            print(
                f"{self.job}  step {state.global_step:2}  reward {logs['reward']:.3f}", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=WANTED)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    is_wanted = WANTED[arguments.job]

    def share_of_wanted_characters(completions, **_):
        """An answer of fewer characters than `ANSWER_TOKENS` counts as that long."""
        texts = ["".join(completion.split()) for completion in completions]
        return [sum(map(is_wanted, text)) / max(len(text), ANSWER_TOKENS) for text in texts]

    with tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            output_dir,
            max_steps=arguments.steps,
            learning_rate=1e-3,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=ANSWER_TOKENS,
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            BASE,
            reward_funcs=share_of_wanted_characters,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
            rollout_func=Rollouts(arguments.url, arguments.job),
            callbacks=[PrintReward(arguments.job)],
        )
        trainer.remove_callback(PrinterCallback)  # which would print every metric
        trainer.train()


if __name__ == "__main__":
    main()
