"""Train the sample classifier, which tells a review's sentiment, and record PEFT's answers.

    python examples/adapters/train_classifier.py      # writes sentiment/ beside this script

It needs peft, from the `dev` extra, and about a minute of one CPU core. The reviews are synthetic,
and made here from fixed seeds. Accuracy is measured on reviews whose things and whose words of
praise or blame were all left out of training.
"""

import argparse
import json
import random
from pathlib import Path

import peft
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = ["negative", "neutral", "positive"]
STEPS = 80
BATCH = 12
TEST_REVIEWS = 90

# Every fourth entry of these lists is kept for the test.
THINGS = (
    "film, hotel, meal, phone, book, service, concert, app, room, coffee, course, laptop, "
    "flight, game, museum, camera, pizza, show, jacket, tour"
)
ADJECTIVES = {
    "negative": "terrible, awful, boring, dreadful, bad, poor, useless, disappointing, horrible, "
    "broken, annoying, miserable, dirty, painful, worthless, lousy",
    "neutral": "blue, rectangular, in Berlin, on Tuesday, from 2019, in English, upstairs, grey, "
    "in two parts, at noon, green, in Madrid, by the station, on the list, for adults, on Friday",
    "positive": "great, wonderful, excellent, superb, good, lovely, perfect, delightful, amazing, "
    "brilliant, enjoyable, outstanding, fantastic, beautiful, pleasant, marvelous",
}
VERBS = {
    "negative": "hated, regretted, disliked, detested, could not stand, did not like, "
    "did not enjoy, despised",
    "neutral": "booked, saw, ordered, noticed, asked about, paid for, looked up, mentioned",
    "positive": "loved, enjoyed, liked, adored, would recommend, was thrilled with, "
    "was happy with, cherished",
}
RECORDED = ["The soup was cold and the waiter was rude.", "The shop opens at nine.", "I loved it!"]


def review(rng, for_test):
    """Return a text and the number of its label."""

    def choose(listed):
        words = listed.split(", ")
        return rng.choice([word for i, word in enumerate(words) if (i % 4 == 3) == for_test])

    label = rng.choice(LABELS)
    thing, adjective, verb = choose(THINGS), choose(ADJECTIVES[label]), choose(VERBS[label])
    texts = [
        f"The {thing} was {adjective}",
        f"This {thing} is {adjective}",
        f"They told us that the {thing} was {adjective}",
        f"I {verb} the {thing}",
        f"My sister {verb} this {thing} last week",
        f"The {thing} was {adjective} and I {verb} it",
    ]
    return rng.choice(texts) + rng.choice([".", ".", "!", ""]), LABELS.index(label)


def load_base():
    return AutoModelForSequenceClassification.from_pretrained(
        BASE, dtype=torch.float32, id2label=dict(enumerate(LABELS))
    )


def train(tokenizer, folder):
    torch.manual_seed(0)
    config = LoraConfig(
        task_type="SEQ_CLS", r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"]
    )
    model = get_peft_model(load_base(), config).train()
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1.5e-3, weight_decay=0.0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 8, STEPS)
    rng = random.Random("train")
    for step in range(1, STEPS + 1):
        texts, labels = zip(*(review(rng, for_test=False) for _ in range(BATCH)), strict=True)
        inputs = tokenizer(list(texts), padding=True, padding_side="right", return_tensors="pt")
        loss = model(**inputs, labels=torch.tensor(labels), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}/{STEPS} loss {loss.item():.3f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    # PEFT saves no labels. `model.config.save_pretrained(folder)` would do too.
    write_json(folder / "config.json", {"id2label": dict(enumerate(LABELS))})


@torch.inference_mode()
def record(tokenizer, folder):
    model = PeftModel.from_pretrained(load_base(), folder).eval()

    def logits(texts):
        inputs = tokenizer(list(texts), padding=True, padding_side="right", return_tensors="pt")
        return model(**inputs, use_cache=False).logits

    rng = random.Random("test")
    texts, labels = zip(*(review(rng, for_test=True) for _ in range(TEST_REVIEWS)), strict=True)
    right = int((logits(texts).argmax(1) == torch.tensor(labels)).sum())
    print(f"{right} of {TEST_REVIEWS} test reviews are right")
    expected = {
        "method": "Reloaded with PEFT, unmerged, float32, CPU, one text at a time.",
        "versions": {each.__name__: each.__version__ for each in (torch, transformers, peft)},
        "accuracy": {"right": right, "of": TEST_REVIEWS},
        "logits": {text: [round(x, 6) for x in logits([text])[0].tolist()] for text in RECORDED},
    }
    write_json(folder / "expected.json", expected)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "sentiment")
    folder = parser.parse_args().out
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    train(tokenizer, folder)
    record(tokenizer, folder)


if __name__ == "__main__":
    main()
