"""Tiny random vision models with adapters, and what transformers and PEFT make of a chat."""

import base64
import io
import json
import warnings
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from packaging.version import Version
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.models.glm4v import image_processing_pil_glm4v as glm
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as resize_qwen3

from tests.support.text import TOKENS, make_backend
from tests.support.tiny import SIZES
from tests.support.zoo import GATED_SHARED, HYBRID

# 5.17 cuts a video's seconds to whole ones, and gives the text after it positions inside it.
REFERENCE_HAS_VIDEOS = Version(transformers.__version__) >= Version("5.27")
FAMILIES = ("qwen2_5_vl", "glm4v", "idefics3")
QWEN3 = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")  # with one tower and one processor
SPECIAL = [
    *("<image>", "<video>", "<|begin_of_image|>", "<|end_of_image|>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|vision_start|>", "<|vision_end|>"),
]
IMAGE, VIDEO = len(TOKENS), len(TOKENS) + 1
TEMPLATE = (  # like SmolVLM's first, it takes no plain strings
    "{% for m in messages %}{{ m.role }}:{% for part in m['content'] %}"
    "{{ part.text if part.type == 'text' else '[<' + part.type + '>]' }}"
    "{% endfor %}</s>{% endfor %}assistant:"
)
WRAPPED = TEMPLATE.replace("'[<'", "'<|vision_start|><'").replace("'>]'", "'><|vision_end|>'")
TARGETS = {
    "language": r".*(language|text)_model.*_proj",
    "tower": r".*\.(blocks|encoder\.layers)\..*(qkv|proj|fc\d)",
    "projector": r".*(merger|merger_list|connector)\..*(proj|mlp\.[02]|fc\d)",
}
TARGETS["all"] = "|".join(TARGETS.values())
PICTURES, FRAMES = (16 * 16, 48 * 48), (16 * 16, 40 * 40)  # the fewest pixels and the most


def save_model(folder, family, heads=2, head_dim=16):
    """`heads` are the tower's. A token has 8 by 8 pixels."""
    text, hidden = SIZES | {"vocab_size": 320}, heads * head_dim
    tower = {"hidden_size": hidden, "intermediate_size": 44, "patch_size": 4}
    outer = {"image_token_id": IMAGE}
    if family == "idefics3":
        tower |= {"num_attention_heads": heads, "num_hidden_layers": 2, "image_size": 24}
        text |= {"model_type": "llama"}
        sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}
        Idefics3ImageProcessorPil(**sizes, image_std=[0.3, 0.4, 0.5]).save_pretrained(folder)
    else:
        tower |= {"num_heads": heads, "depth": 3, "out_hidden_size": text["hidden_size"]}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        outer |= {"video_token_id": VIDEO}
        if family == "glm4v":
            tower |= {"image_size": 20}
            rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        elif family in QWEN3:
            tower |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
            rope |= {"mrope_section": [5, 2, 1]}
            text |= {"head_dim": 16, "num_hidden_layers": 3}
            if family.endswith("moe"):
                text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
            if family.startswith("qwen3_5"):
                del tower["deepstack_visual_indexes"]
                rope |= {"partial_rotary_factor": 0.5}
                text |= deepcopy(HYBRID) | (GATED_SHARED if family.endswith("moe") else {})
        else:
            tower |= {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 5}
        text |= {"rope_parameters": rope}
        for name, limits in (("preprocessor", PICTURES), ("video_preprocessor", FRAMES)):
            depth = 2 if family == "glm4v" else 1
            size = {"shortest_edge": limits[0] * depth, "longest_edge": limits[1] * depth}
            settings = {"size": size, "patch_size": 4}
            if family in QWEN3:
                settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
                if limits is FRAMES:
                    settings["size"] = {key: 2 * pixels for key, pixels in size.items()}
            folder.mkdir(exist_ok=True)
            (folder / f"{name}_config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **outer)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.data.normal_(float(name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    backend = make_backend()
    backend.add_special_tokens(SPECIAL)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    template = WRAPPED if family in QWEN3 else TEMPLATE
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder


def save_adapter(folder, base, targets, seed=0, strength=0.5, **config):
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=4, target_modules=targets, **config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, strength * 4**-0.5 * 3**0.5)
    model.save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    noise = np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 3))
    return Image.fromarray(noise.astype(np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def ask(*parts):
    """A chat of texts, lists of frames, ready parts, and whatever else as images."""

    def part(given):
        if isinstance(given, str):
            return {"type": "text", "text": given}
        if isinstance(given, list):
            return {"type": "video", "video": given}
        return given if isinstance(given, dict) else {"type": "image", "image": given}

    return [{"role": "user", "content": [*map(part, parts)]}]


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


class Processor:
    """transformers' own for pictures. Those for videos need torchvision, and are stood in for."""

    def __init__(self, base):
        self.family = json.loads((base / "config.json").read_text())["model_type"]
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        kinds = qwen.Qwen2VLImageProcessorPil, glm.Glm4vImageProcessorPil, Idefics3ImageProcessorPil
        kind = kinds[0 if self.family in QWEN3 else FAMILIES.index(self.family)]
        self.images = kind.from_pretrained(base)
        self.template = json.loads((base / "chat_template.json").read_text())["chat_template"]

    def __call__(self, chat):
        parts = [part for message in chat for part in message["content"]]
        text = self.tokenizer.apply_chat_template(chat, chat_template=self.template, tokenize=False)
        pictures = [part["image"] for part in parts if part["type"] == "image"]
        if self.family == "idefics3":
            whole = Idefics3Processor(self.images, self.tokenizer, image_seq_len=9)
            inputs = whole(pictures or None, text, add_special_tokens=False, return_tensors="pt")
            return {key: inputs[key] for key in ("input_ids", "pixel_values") if key in inputs}
        inputs = dict(self.images(pictures, return_tensors="pt")) if pictures else {}
        for grid in inputs.get("image_grid_thw", ()):
            text = text.replace("<image>", "\1" * (int(grid.prod()) // 4), 1)
        videos = [self._video(part) for part in parts if part["type"] == "video"]
        text = text.replace("<|vision_start|><video><|vision_end|>", "<video>")
        for *_, spelt in videos:
            text = text.replace("<video>", spelt, 1)
        kinds = [ord(mark) for mark in text if mark in "\1\2"]
        text = text.replace("\1", "<image>")
        text = text.replace("\2", "<image>" if self.family == "glm4v" else "<video>")
        ids = self.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        types = torch.zeros_like(ids)
        types[(ids == IMAGE) | (ids == VIDEO)] = torch.tensor(kinds, dtype=ids.dtype)
        if videos:
            pixels, grids, seconds, _ = zip(*videos, strict=True)
            inputs["pixel_values_videos"] = torch.cat(pixels)
            inputs["video_grid_thw"] = torch.tensor(grids)
            if self.family == "qwen2_5_vl":
                inputs["second_per_grid_ts"] = torch.tensor(seconds)
        return inputs | {"input_ids": ids, "mm_token_type_ids": types}

    def _video(self, part):
        frames, fps, size = part["video"], part.get("fps", 2), part["video"][0].size[::-1]
        if self.family == "glm4v":
            height, width = glm.smart_resize(len(frames), *size, 2, 8, *(2 * x for x in FRAMES))
        elif self.family in QWEN3:
            height, width = resize_qwen3(len(frames), *size, 2, 8, *(2 * x for x in FRAMES))
        else:
            height, width = qwen.smart_resize(*size, 8, *FRAMES)
        frames = [frame.resize((width, height), Image.BICUBIC) for frame in frames]
        frames += frames[-1:] * (len(frames) % 2)
        stills = self.images(frames, do_resize=False, return_tensors="pt")["pixel_values"]
        pairs, run = len(frames) // 2, "\2" * (height * width // 64)
        pixels = stills.view(pairs, 2, -1, 3, 2, 16)[..., 0, :].permute(0, 2, 3, 1, 4)
        if self.family == "glm4v":
            run = f"<|begin_of_image|>{run}<|end_of_image|>{{}}"
        spelt = "".join(run.format(int(2 * i / fps)) for i in range(pairs))
        grid = (pairs, height // 4, width // 4)
        if self.family in QWEN3:
            spelt = self._with_timestamps(grid, len(part["video"]), fps)
        return pixels.reshape(-1, 96), grid, 2 / fps, spelt

    def _with_timestamps(self, grid, frames, fps):
        """transformers' own spelling, by a processor that is made without its video processor."""
        whole = object.__new__(Qwen3VLProcessor)
        whole.video_processor = SimpleNamespace(merge_size=2, temporal_patch_size=2)
        whole.vision_start_token, whole.vision_end_token = SPECIAL[-2:]
        whole.video_token = "\2"
        metadata = SimpleNamespace(fps=fps, frames_indices=[*range(frames)])
        inputs = {"video_grid_thw": torch.tensor([grid]), "video_metadata": [metadata]}
        return whole.replace_video_token(inputs, 0)


class Oracle:
    def __init__(self, base, adapter=None, dtype=torch.float32, device="cpu"):
        model = AutoModelForImageTextToText.from_pretrained(base, dtype=dtype)
        self.inner = model.model
        with warnings.catch_warnings(action="ignore"):
            model = PeftModel.from_pretrained(model, adapter) if adapter else model
        self.model = model.to(device).eval()

    @torch.inference_mode()
    def distributions(self, inputs, answer):
        """The log-probabilities at each of the answer's tokens."""
        more = torch.tensor([answer[:-1]], dtype=torch.long)
        tails = {"input_ids": more, "mm_token_type_ids": 0 * more, "token_type_ids": 0 * more}
        inputs = {k: torch.cat([v, tails[k]], 1) if k in tails else v for k, v in inputs.items()}
        if self.inner.config.model_type == "glm4v" and "video_grid_thw" in inputs:
            inputs = self._frames_as_pictures(inputs) if "pixel_values" in inputs else inputs
        self.inner.rope_deltas = None  # it would carry them over from another chat
        inputs = {key: value.to(self.model.device) for key, value in inputs.items()}
        logits = self.model(**inputs, use_cache=False).logits[0, -len(answer) :]
        return logits.float().log_softmax(-1).cpu()

    def _frames_as_pictures(self, inputs):
        """transformers' GLM cannot run both in one prompt. Here the pictures come first."""
        grids = [[1, h, w] for t, h, w in inputs["video_grid_thw"].tolist() for _ in range(t)]
        return {
            "input_ids": inputs["input_ids"],
            "position_ids": self.inner.get_rope_index(**inputs)[0],
            "pixel_values": torch.cat([inputs["pixel_values"], inputs["pixel_values_videos"]]),
            "image_grid_thw": torch.cat([inputs["image_grid_thw"], torch.tensor(grids)]),
        }

    def errors(self, inputs, result):
        """For all the alternatives that the result lists."""
        ids = torch.tensor([[*each.top] for each in result.logprobs])
        found = torch.tensor([[*each.top.values()] for each in result.logprobs])
        return (self.distributions(inputs, result.token_ids).gather(1, ids) - found).abs()
