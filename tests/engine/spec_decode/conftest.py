from tests.support.steps import one_thread  # noqa: F401
