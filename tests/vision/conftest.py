from functools import cache

import pytest

from tests.support.vision import save_model


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    return cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))
