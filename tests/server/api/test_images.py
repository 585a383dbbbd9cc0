"""Images over HTTP."""

import json

import pytest
from PIL import Image, ImageDraw
from transformers import AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

from manylora.checkpoint.source import locate
from tests.support.checks import TOLERANCE
from tests.support.launcher import fetch, serving
from tests.support.vision import (
    TARGETS,
    Oracle,
    ask,
    by_url,
    data_url,
    picture,
    save_adapter,
    saved,
)

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_all_dialects_see_the_same_picture(vision_base):
    cat, dog = (data_url(saved(picture(30, 20, seed))) for seed in (0, 1))
    flags = "--max-images", 2, "--pool-size", "16MiB"
    with serving(vision_base("qwen2_5_vl"), *flags) as server:

        def chat(url):
            body = {"messages": ask(by_url(url)), "temperature": 0, "logprobs": True}
            one = {"max_tokens": 1, "add_special_tokens": True}  # as /generate does
            return fetch(f"{server.url}/v1/chat/completions", body | one)

        def generate(text, images):
            body = {"text": text, "image_data": images, "return_logprob": True}
            params = {"temperature": 0, "max_new_tokens": 1}
            return fetch(f"{server.url}/generate", body | {"sampling_params": params})

        status, refusal = chat(cat[:200])
        assert status == 400 and "messages[0].content[0]" in refusal["error"]["message"]
        wanted = [chat(x)[1]["choices"][0]["logprobs"]["content"][0]["logprob"] for x in (cat, dog)]
        assert abs(wanted[0] - wanted[1]) > 20 * TOLERANCE
        the_same = {"temperature": 0, "add_special_tokens": True, "max_tokens": 1}
        part = {"type": "input_image", "image_url": dog}
        body = {"input": [{"role": "user", "content": [part]}], "top_logprobs": 1} | the_same
        _, response = fetch(f"{server.url}/v1/responses", body | {"skip_special_tokens": False})
        [found] = response["output"][0]["content"][0]["logprobs"]
        assert found["logprob"] == pytest.approx(wanted[1], abs=TOLERANCE)
        source = {"type": "base64", "media_type": "image/png", "data": dog.partition(",")[2]}
        body = {"messages": ask({"type": "image", "source": source})} | the_same
        _, message = fetch(f"{server.url}/v1/messages", body | {"skip_special_tokens": False})
        assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"]
        counted = fetch(f"{server.url}/v1/messages/count_tokens", body)[1]["input_tokens"]
        assert counted == response["usage"]["input_tokens"]

        tokenizer = AutoTokenizer.from_pretrained(vision_base("qwen2_5_vl"))
        text = "user:[<image>]</s>assistant:"
        ids = fetch(f"{server.url}/tokenize", {"messages": ask(by_url(cat))})[1]["tokens"]
        assert len(ids) == len(tokenizer.encode(text, add_special_tokens=False)) + 7
        _, replies = generate([text, text], [cat, [dog.partition(",")[2]]])
        found = [reply["meta_info"]["output_token_logprobs"][0][0] for reply in replies]
        assert found == pytest.approx(wanted, abs=TOLERANCE)
        for images, cause in ((cat, "--max-images"), (["cat.png", None, None], "never read")):
            status, refusal = generate([text] * 3, images)
            assert status == 400 and cause in json.dumps(refusal)


@pytest.mark.slow
def test_smolvlm_with_an_adapter_describes_a_drawing_as_peft_does(tmp_path):
    base = str(locate(SMOL, weights=True))
    adapter = save_adapter(tmp_path, base, TARGETS["all"], strength=0.01)
    drawing = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(drawing).ellipse((260, 20, 380, 140), "red")
    question = "What shape and colour is this?"
    tokenizer = AutoTokenizer.from_pretrained(base)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(base), tokenizer, 64)
    text = f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"
    inputs = processor([drawing], text, add_special_tokens=False, return_tensors="pt")
    inputs = {key: inputs[key] for key in ("input_ids", "pixel_values")}
    flags = "--lora", f"mine={adapter}", "--dtype", "float32", "--pool-size", "256MiB"
    with (
        serving(SMOL, *flags, "--max-model-len", 2048) as server,
        server.openai_client() as client,
    ):
        replies = [
            client.chat.completions.create(
                model=name,
                messages=ask(by_url(data_url(saved(drawing))), question),
                temperature=0,
                max_tokens=16,
                logprobs=True,
                extra_body={"return_token_ids": True},
            )
            for name in (SMOL, "mine")
        ]
    firsts = []
    for reply, path in zip(replies, (None, adapter), strict=True):
        [choice] = reply.choices
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        scores, tokens = Oracle(base, path).distributions(inputs, choice.token_ids).max(1)
        assert choice.token_ids == tokens.tolist()
        found = [each.logprob for each in choice.logprobs.content]
        assert found == pytest.approx(scores.tolist(), abs=TOLERANCE)
        assert "red" in choice.message.content.lower()
        firsts.append(found[0])
    assert abs(firsts[0] - firsts[1]) > 10 * TOLERANCE
