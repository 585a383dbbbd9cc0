"""Run by lorax-client's own Python, with a server's URL. The client validates every reply."""

import asyncio
import json
import sys

from lorax import AsyncClient, Client, MergedAdapters, errors

client = Client(sys.argv[1])
EIGHT = {"max_new_tokens": 8, "ignore_eos_token": True}


def ids(**options):
    return tuple(token.id for token in client.generate("Hi", **EIGHT, **options).details.tokens)


whole = client.generate(
    "Hi", adapter_id="a1", decoder_input_details=True, return_k_alternatives=2, **EIGHT
)
assert (whole.details.finish_reason, whole.details.generated_tokens) == ("length", 8)
assert len(whole.details.prefill) == whole.details.prompt_tokens
assert {len(token.alternative_tokens) for token in whole.details.tokens} == {2}

events = list(client.generate_stream("Hi", adapter_id="a1", **EIGHT))
assert tuple(event.token.id for event in events) == ids(adapter_id="a1")
assert events[-1].generated_text == whole.generated_text
later = asyncio.run(AsyncClient(sys.argv[1]).generate("Hi", adapter_id="a1", **EIGHT))
assert later.generated_text == whole.generated_text

merge = MergedAdapters(ids=["a1", "a2"], weights=[1, 1], merge_strategy="ties", density=0.5)
assert len({ids(), ids(adapter_id="a1"), ids(adapter_id="a2"), ids(merged_adapters=merge)}) == 4

best = client.generate("Hi", do_sample=True, best_of=2, **EIGHT)
assert len(best.details.best_of_sequences) == 1

schema = {"type": "json_object", "schema": {"const": {"ok": True}}}
answer = client.generate("Hi", response_format=schema, max_new_tokens=200)
assert json.loads(answer.generated_text) == {"ok": True}

for options, expected in (
    ({"adapter_id": "absent"}, errors.NotFoundError),
    ({"max_new_tokens": 10**6}, errors.ValidationError),
):
    try:
        client.generate("Hi", **options)
    except expected:
        continue
    raise AssertionError(f"{options} was not refused")
