import shutil

import pytest

from tests.support.text import save_tokenizer
from tests.support.tiny import save_adapter, save_model


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """`base`, its adapter `a`, and `bare`, which has no tokenizer to wait for."""
    root = tmp_path_factory.mktemp("cli")
    save_model(root / "bare", max_position_embeddings=8192)
    save_tokenizer(shutil.copytree(root / "bare", root / "base"))
    save_adapter(root / "a", root / "base", seed=1)
    return root
