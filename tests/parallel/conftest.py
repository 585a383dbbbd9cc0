from tests.engine.conftest import one_thread, tiny  # noqa: F401
