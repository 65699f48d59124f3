"""lm-evaluation-harness scores a task through the router as it does with transformers."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.pool import running_pool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

QUESTIONS = [
    ("Which gas do plants take from the air?", ["carbon dioxide", "helium", "neon", "chlorine gas"]),
    ("What is the capital of France?", ["Paris", "São Paulo", "東京", "a small town near the sea"]),
    ("How many legs has a spider?", ["eight", "6", "1,000", "none at all"]),
    ("What does water become when it freezes?", ["ice", "steam", "sand 🏖", "crème brûlée"]),
    ("Which animal barks?", ["a dog", "a goldfish", "an owl", "the earthworm"]),
    ("Which Python keyword defines a function?", ["def", "func()", "lambda x:\n    x", "class"]),
]
# In a process of its own, so that the harness reads these before it is imported: it must reach for no hub.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "*"}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (folder / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "trivia",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "trivia.yaml").write_text(json.dumps(task))

    def evaluate(kind, **arguments):
        """Each choice's log-likelihood and whether it is the greedy one, and the harness's log."""
        output = tmp_path_factory.mktemp("results")
        command = [sys.executable, "-m", "lm_eval", "--model", kind, "--tasks", str(folder / "trivia.yaml")]
        command += ["--model_args", ",".join(f"{name}={value}" for name, value in arguments.items())]
        command += ["--device", "cpu", "--batch_size", "4", "--log_samples", "--output_path", str(output)]
        environment = os.environ | OFFLINE | {"HF_HOME": str(folder / "cache"), "OPENAI_API_KEY": "unused"}
        run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=600)
        assert run.returncode == 0, run.stderr
        (samples,) = output.rglob("samples_*.jsonl")
        pairs = [pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]]
        return [float(score) for score, _ in pairs], [greedy for _, greedy in pairs], run.stderr

    return evaluate


@pytest.fixture(scope="module")
def expected(evaluate, smollm):
    return evaluate("hf", pretrained=smollm, dtype="float32")


@pytest.fixture(scope="module")
def pool(smollm, tmp_path_factory):
    settings = {"transport": "tcp", "dtype": "float32", "kv_cache_tokens": 4096, "forked": True}
    with running_pool(smollm, tmp_path_factory.mktemp("logs"), **settings) as pool:
        yield pool


@pytest.mark.parametrize("tokenizer", ["local", "remote"])
def test_log_likelihoods_equal_those_of_transformers(evaluate, expected, pool, smollm, tokenizer):
    before = pool.prefill.computed()
    own = {"tokenizer": smollm, "tokenizer_backend": "huggingface"} if tokenizer == "local" else {}
    url = pool.router.url + "/v1/completions"
    scores, greedy, log = evaluate("local-completions", model="model", base_url=url, **own)
    differences = [abs(ours - theirs) for ours, theirs in zip(scores, expected[0], strict=True)]
    print(f"The largest of {len(differences)} differences is {max(differences):.1e}")
    assert len(differences) == 4 * len(QUESTIONS)
    assert max(differences) < 1e-3
    assert greedy == expected[1]
    assert ("Using remote tokenizer" in log) == (tokenizer == "remote")
    assert pool.prefill.computed() > before
    assert pool.moved_bytes() > 0
