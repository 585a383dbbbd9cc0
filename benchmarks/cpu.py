"""manylora beside transformers + PEFT on a CPU, end to end, in the same run.

    python benchmarks/cpu.py

Each request has 128 random tokens in, 64 greedy tokens out, and its own adapter of rank 16 on all
seven projections. PEFT runs in float32, with all requests in one batch. A lone request uses the
active adapter, which is faster than naming it; the adapter is not merged into the weights.
It exits with 1 if the answers disagree.
"""

# ruff: noqa: E402
import argparse
import os
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

# transformers imports a package named `kernels`, which the script beside this one would hide.
sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from manylora import LLM, Sampling

PROMPT = 128
OUTPUT = 64
RANK = 16
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BATCH_SIZES = (16, 1)
NAMES = [f"adapter{i}" for i in range(max(BATCH_SIZES))]
# How far the likeliest tokens' log-probabilities may be from PEFT's, on average over one answer.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.05}


def peft_with_adapters(name, folder):
    """Load the model with random adapters, and save each to a subfolder of `folder`."""
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, config, adapter_name=NAMES[0])
    for adapter in NAMES[1:]:
        model.add_adapter(adapter, config)
    for path, parameter in model.named_parameters():
        if "lora_B" in path:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return model.eval()


def adapter_arguments(requests):
    """What makes PEFT give each request its adapter. One request uses the active adapter."""
    return {"adapter_names": NAMES[:requests]} if requests > 1 else {}


@torch.inference_mode()
def run_peft(model, prompts, tokens=OUTPUT):
    out = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=tokens,
        do_sample=False,
        eos_token_id=None,
        **adapter_arguments(len(prompts)),
    )
    assert out.shape[1] == PROMPT + tokens
    return out[:, PROMPT:]


def run_ours(llm, prompts, tokens=OUTPUT, logprobs=None):
    sampling = Sampling(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs)
    results = llm.generate(prompts, sampling, adapter=NAMES[: len(prompts)])
    assert all(len(result.token_ids) == tokens and not result.cached_tokens for result in results)
    return results


@torch.inference_mode()
def logprob_errors(model, prompts, results, adapter_names):
    """Each answer's mean distance between our top log-probabilities and PEFT's: [requests]."""
    tokens = torch.tensor([result.token_ids for result in results])  # [requests, OUTPUT]
    top_ids = torch.tensor([[list(entry.top) for entry in r.logprobs] for r in results])
    ours = torch.tensor([[list(entry.top.values()) for entry in r.logprobs] for r in results])
    inputs = torch.cat([prompts, tokens[:, :-1]], 1)
    logits = model(input_ids=inputs, adapter_names=adapter_names, logits_to_keep=OUTPUT).logits
    theirs = logits.log_softmax(2).gather(2, top_ids)  # [requests, OUTPUT, top]
    return (ours - theirs).abs().mean((1, 2))


def timed(run, *args):
    time.sleep(0.2)  # until the other side's idle threads have stopped spinning
    start = time.perf_counter()
    answer = run(*args)
    return time.perf_counter() - start, answer


def measure(llm, model, requests, repeats, tolerance):
    """Print both sides' speeds at one batch size, and return whether their answers agree."""

    def random_prompts():
        return torch.randint(model.config.vocab_size, (requests, PROMPT))

    # The check also warms both sides up, and brings the adapters into the pool.
    prompts = random_prompts()
    results = run_ours(llm, prompts, logprobs=5)
    adapted = logprob_errors(model, prompts, results, NAMES[:requests])
    base = logprob_errors(model, prompts, results, ["__base__"] * requests)
    # Being far from the base model shows that the tolerance could not hide a missing adapter.
    agree = bool(adapted.max() < tolerance and base.min() > 4 * tolerance)
    run_peft(model, prompts, 2)
    ours = []  # tokens a second in each repeat
    theirs = []
    same = 0
    for _ in range(repeats):
        prompts = random_prompts()
        seconds, results = timed(run_ours, llm, prompts)
        ours.append(requests * OUTPUT / seconds)
        seconds, tokens = timed(run_peft, model, prompts)
        theirs.append(requests * OUTPUT / seconds)
        same += sum(r.token_ids == row for r, row in zip(results, tokens.tolist(), strict=True))
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"\n{requests} at once, each with its own adapter")
    for name, rates in (("manylora", ours), ("PEFT", theirs)):
        spread = f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"  {name:9}{statistics.median(rates):7.1f} output tokens/s ({spread})")
    print(f"  {ratio:.2f} times PEFT")
    print(
        f"  answers {'agree' if agree else 'DISAGREE'}: log-probabilities are within "
        f"{adapted.max():.1e} of PEFT's, and {base.min():.1e} or more from the base model's; "
        f"{same} of {requests * repeats} timed answers are identical"
    )
    return agree


def processor():
    known = torch.cpu.get_capabilities()
    features = [name for name in ("avx2", "avx512_f", "avx512_bf16", "amx_bf16") if known.get(name)]
    return f"{known['cpu_name']} ({', '.join([platform.machine(), *features])})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto", choices=["auto", *TOLERANCES], help="ours")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    # The engine's process reads these.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(args.threads)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        model = peft_with_adapters(args.model, folder)
        adapters = {name: Path(folder, name) for name in NAMES}
        with LLM(args.model, adapters, device="cpu", dtype=args.dtype) as llm:
            dtype = llm._frontend.engine.info.dtype
            print(f"{args.model} in {dtype}, {args.threads} threads of {processor()}")
            agreed = [measure(llm, model, n, args.repeats, TOLERANCES[dtype]) for n in BATCH_SIZES]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
