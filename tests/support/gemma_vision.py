"""Tiny random Gemmas with a vision tower, and what transformers' processors make of a chat."""

import json
from copy import deepcopy
from inspect import signature
from types import SimpleNamespace

import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma4Model,
    PreTrainedTokenizerFast,
)
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.processing_gemma3 import Gemma3Processor
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor

from tests.support import tiny, zoo
from tests.support.text import make_backend
from tests.support.vision import IMAGE, TEMPLATE, VIDEO

AUDIO = VIDEO + 1
SPECIAL = ["<image>", "<video>", "<audio>"]
WRAPPERS = {"gemma3": ["<start_of_image>", "<end_of_image>"], "gemma4": ["<|image>", "<image|>"]}
#: Each one's text model in the zoo, and what is particular to its tower. A window has 19 tokens.
VARIANTS = {
    "gemma3": ("gemma3_text", {"image_size": 48}),  # a picture has 36 tokens
    "gemma4-e": ("gemma4_text", {"use_clipped_linears": True}),  # up to 70, which are causal
    "gemma4-large": ("gemma4_text-experts", {"standardize": True}),
}
TARGETS = {
    "language": r".*language_model.*_proj",
    "tower": r".*(vision_tower.*(_proj\.linear|input_proj|fc\d)|embedding_projection)",
    "siglip": r".*vision_tower.*(_proj|fc\d)",
}


def targets(variant, *parts):
    """A pattern for LoRA on the "language" model, on the "tower" and its projector, or on both."""
    tower = "siglip" if variant == "gemma3" else "tower"
    return "|".join(TARGETS[tower if part == "tower" else part] for part in parts)


def save_model(folder, variant, heads=2, head_dim=16):
    """`heads` are the tower's."""
    family = variant.partition("-")[0]
    text_family, particular = VARIANTS[variant]
    text = deepcopy(tiny.SIZES | zoo.MORE_FAMILIES[text_family])
    text |= {"vocab_size": 320, "pad_token_id": 3}
    tower = {"hidden_size": heads * head_dim, "intermediate_size": 44, "patch_size": 4}
    tower |= {"num_attention_heads": heads, "num_hidden_layers": 2} | particular
    if family == "gemma3":
        outer = {"image_token_index": IMAGE, "mm_tokens_per_image": 36}
        size = {"height": 48, "width": 48}
        Gemma3ImageProcessorPil(size=size, image_std=[0.3, 0.4, 0.5]).save_pretrained(folder)
    else:
        text |= {"vocab_size_per_layer_input": 320}
        if variant == "gemma4-large":
            text |= {"use_bidirectional_attention": "vision"}
        tower |= {"num_key_value_heads": heads, "head_dim": head_dim}
        tower |= {"position_embedding_size": 210}
        outer = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
        Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70).save_pretrained(folder)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **outer)
    model = AutoModelForImageTextToText.from_config(config)
    _randomize(model, family)
    model.save_pretrained(folder)
    backend = make_backend()
    backend.add_special_tokens(SPECIAL + WRAPPERS[family])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    template = TEMPLATE
    if family == "gemma3":
        template = template.replace("'[<' + part.type + '>]'", "'<start_of_image>'")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def _randomize(model, family):
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            inputs = parameter[0].numel() if "patch_embedding" in name else parameter.shape[-1]
            parameter.data.normal_(0, inputs**-0.5)
        else:
            adds_one = family == "gemma3" and "vision_tower" not in name
            parameter.data.normal_(float(not adds_one and not name.endswith("bias")), 0.2)
        if family == "gemma4" and ".k_norm." in name:  # nothing else scales its scores
            parameter.data *= len(parameter) ** -0.5
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max")):  # bounds that many values exceed
            buffer.uniform_(0.8, 1.6).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith(("layer_scalar", "std_scale")):
            buffer.uniform_(0.5, 0.9)
        elif name.endswith("std_bias"):
            buffer.normal_(0, 2)


class Processor:
    """transformers' own. Gemma 4's for videos needs torchvision, so frames go as pictures do."""

    def __init__(self, base):
        self.family = json.loads((base / "config.json").read_text())["model_type"]
        before, after = WRAPPERS[self.family]
        tokens = {"image_token": "<image>", "boi_token": before, "eoi_token": after}
        self.tokenizer = AutoTokenizer.from_pretrained(base, extra_special_tokens=tokens)
        kind = Gemma3ImageProcessorPil if self.family == "gemma3" else Gemma4ImageProcessorPil
        self.images = kind.from_pretrained(base)

    def __call__(self, chat):
        parts = [part for message in chat for part in message["content"]]
        pictures = [part["image"] for part in parts if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(chat, tokenize=False)
        if self.family == "gemma4":
            return self._gemma4(text, pictures, [part for part in parts if part["type"] == "video"])
        whole = Gemma3Processor(self.images, self.tokenizer, image_seq_length=36)
        inputs = whole(pictures or None, text, add_special_tokens=False, return_tensors="pt")
        return {key: value for key, value in inputs.items() if key != "attention_mask"}

    def _gemma4(self, text, pictures, videos):
        whole = object.__new__(Gemma4Processor)  # which is made without its video processor
        whole.boi_token, whole.eoi_token = WRAPPERS["gemma4"]
        whole.image_token, whole.video_token = "\1", "\2"
        inputs = dict(self.images(pictures, return_tensors="pt")) if pictures else {}
        for index in range(len(pictures)):
            text = text.replace("<image>", whole.replace_image_token(inputs, index), 1)
        inputs.pop("num_soft_tokens_per_image", None)

        stills = [self.images(video["video"], return_tensors="pt") for video in videos]
        for video, frames in zip(videos, stills, strict=True):
            fps = video.get("fps", 2)
            times = [index / fps for index in range(len(video["video"]))]
            facts = {
                "num_soft_tokens_per_video": frames["num_soft_tokens_per_image"],
                "video_metadata": [SimpleNamespace(fps=fps, timestamps=times)],
            }
            text = text.replace("<video>", whole.replace_video_token(facts, 0), 1)
        if videos:
            # Older versions of transformers give videos an axis of their own.
            is_flat = "num_frames_per_video" in signature(Gemma4Model.get_video_features).parameters
            join = torch.cat if is_flat else torch.stack
            inputs["pixel_values_videos"] = join([each["pixel_values"] for each in stills])
            inputs["video_position_ids"] = join([each["image_position_ids"] for each in stills])
            if is_flat:
                inputs["num_frames_per_video"] = torch.tensor([len(v["video"]) for v in videos])

        text = text.replace("\1", "<image>").replace("\2", "<video>")
        ids = self.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO)}
