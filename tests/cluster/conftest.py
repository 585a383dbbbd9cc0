import pytest
import torch

from tests.support.checks import TOLERANCE, prompt
from tests.support.text import save_tokenizer
from tests.support.tiny import Oracle, save_adapter, save_model


class Files:
    """A base model, the adapters `one`, `two` and `three` under a root, and what PEFT says."""

    prompt = prompt(12)

    def __init__(self, folder):
        self.base = save_tokenizer(save_model(folder / "base", max_position_embeddings=8192))
        self.root = folder / "adapters"
        self._oracles = {None: Oracle(self.base)}
        for seed, name in enumerate(("one", "two", "three"), 1):
            self._oracles[name] = Oracle(self.base, save_adapter(self.root / name, self.base, seed))
        self.flags = [
            *(str(self.base), "--served-model-name", "tiny", "--device", "cpu"),
            *("--pool-size", "8MiB", "--lora-root", str(self.root)),
        ]

    def question(self, model, **fields):
        body = {"model": model, "prompt": self.prompt, "temperature": 0, "max_tokens": 6}
        return body | {"logprobs": 0, "return_token_ids": True, "ignore_eos": True} | fields

    def author(self, *replies):
        """The one adapter, or None, with which PEFT gives this reply or these chunks."""
        choices = [reply["choices"][0] for reply in replies]
        tokens = [token for each in choices for token in each["token_ids"]]
        logprobs = [value for each in choices for value in each["logprobs"]["token_logprobs"]]
        errors = {
            name: oracle.score(self.prompt + tokens)[-len(tokens) :] - torch.tensor(logprobs)
            for name, oracle in self._oracles.items()
        }
        [best, second, *_] = sorted(errors, key=lambda name: errors[name].abs().max())
        assert errors[best].abs().max() < TOLERANCE < errors[second].abs().max() / 20
        return best


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("cluster"))
