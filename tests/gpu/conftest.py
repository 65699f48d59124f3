import pytest

from baton.kernels.cuda.jit_cache import prepare_compilers


@pytest.fixture(scope="session", autouse=True)
def prebuilt_modules():
    """As a worker does. A test that builds a FlashInfer wrapper itself would otherwise compile its module again."""
    prepare_compilers()
