import os
from functools import cache

import pytest
import torch
from huggingface_hub import constants

# Triton reads this when it is first imported. Without a GPU, its kernels run in the interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """What tests derive from their toy models stays out of the user's cache. Downloads do not."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def vision_base(tmp_path_factory):
    """The folder of a family's tiny vision model, which is saved once."""
    from tests.support.vision import save_model  # here, since transformers is slow to import

    return cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))
