"""A tokenizer for the tiny models, of Llama 2's kind: spaces as "▁", and bytes to fall back on."""

import string

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("i", "n"), ("▁", "in"), ("o", "n")]
TOKENS = [
    *("<unk>", "<s>", "</s>"),
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *"▁.:" + string.ascii_lowercase,
    *(left + right for left, right in MERGES),
]
ID = {token: i for i, token in enumerate(TOKENS)}
TEMPLATE = (
    "{{ bos_token }}{{ preamble }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
#: A Lark grammar for "7", whose compile overflows a stack of the usual 8 MiB.
LONG_CHAIN = "start:r0\n" + "".join(f"r{i}:r{i + 1}\n" for i in range(15_000)) + 'r15000:"7"'


def byte_ids(data):
    return [ID[f"<0x{byte:02X}>"] for byte in data]


#: A `logit_bias` under which a model with random weights writes JSON briefly.
NO_WHITE_SPACE = dict.fromkeys([ID["▁"], *byte_ids(b" \t\r\n")], -100)


def make_backend():
    backend = Tokenizer(models.BPE(ID, MERGES, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in TOKENS[:3]])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return backend


def byte_level_backend():
    """Of Llama 3's kind. Where its tokens end in a long number or run depends on the start."""
    merges = [("a", "a"), ("aa", "aa"), ("a", "b"), ("ab", "ab"), ("1", "1"), ("11", "1")]
    merges += [("1", "2"), ("Ġ", "Ġ"), ("ĠĠ", "ĠĠ"), ("Ġ", "w"), ("o", "r"), ("Ġw", "or")]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    words = Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken("<|end|>", lstrip=True, rstrip=True)])
    return backend


def save_tokenizer(folder, template=TEMPLATE):
    PreTrainedTokenizerFast(
        tokenizer_object=make_backend(),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    ).save_pretrained(folder)
    return folder
