"""Answers with reasoning and calls, put through the parser and the grammar without an engine."""

import json

from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from manylora import Sampling
from manylora.engine.grammar.matcher import make_matcher, make_tokenizer
from manylora.frontend.query import Query
from manylora.frontend.structured.answer_parser import AnswerParser, join_parts
from manylora.frontend.structured.compiler import write_grammar
from manylora.frontend.structured.detection import detect_answer_format
from manylora.frontend.structured.grammar_writer import GrammarWriter
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.options import TextOptions
from tests.support.text import byte_level_backend

#: What is one token in the real vocabularies of these formats.
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_end|>", "<|observation|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|call|>", "<|return|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<function_calls>", "</function_calls>"),
]


class Vocabulary:
    """Bytes and a few words. If `marked`, each marker is a special token too."""

    def __init__(self, marked):
        loaded = PreTrainedTokenizerFast(
            tokenizer_object=byte_level_backend(), bos_token="<s>", eos_token="</s>"
        )
        if marked:
            loaded.add_tokens(MARKERS, special_tokens=True)
        self.tokenizer = Tokenizer(loaded)
        self.size = len(loaded)
        self.theirs = make_tokenizer(Backend.from_str(self.tokenizer.to_json()), self.size)
        self.special_ids = loaded.get_added_vocab()

    def encode(self, text):
        return self.tokenizer.encode(text, False, 10**6)

    def prompt(self, template, chat, **sampling):
        """A chat's prompt, and the format that is expected of its answer."""
        tokenizer = self.tokenizer.with_templates({"default": template}, None)
        prompt = tokenizer.render(chat)
        query = Query(chat, Sampling(**sampling))
        tail = self.encode(prompt[-200:])
        return prompt, detect_answer_format(query, tail, tokenizer, TextOptions())

    def matcher(self, answer_format, tools, kind=None, value=None):
        writer = GrammarWriter(self.theirs, self.special_ids)
        return make_matcher(self.theirs, write_grammar(writer, answer_format, kind, value, tools))

    def takes(self, matcher, text):
        matcher = matcher.deep_copy()
        ids = self.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def read(answer_format, pieces):
    """The thoughts, the text and the calls of an answer, with each call's arguments as text."""
    parser = AnswerParser(answer_format)
    text = "".join(parser.add(piece, i == len(pieces)) for i, piece in enumerate(pieces, 1))
    calls = [(call.name, call.arguments) for call in join_parts(parser.parts)]
    return "".join(parser.thoughts), text, calls


def read_values(answer_format, pieces):
    """Like `read`, with the arguments parsed."""
    thoughts, text, calls = read(answer_format, pieces)
    return thoughts, text, [(name, json.loads(arguments)) for name, arguments in calls]


def split_at_random(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text) // 3)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
