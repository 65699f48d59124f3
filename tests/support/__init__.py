import pytest

pytest.register_assert_rewrite("tests.support.calls")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
