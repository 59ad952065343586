import os

import pytest
import torch

from tests import plain, tiny

# Ranks and parallel test workers share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test sees the developer's cache, MLflow server or working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FDPO_CACHE", str(tmp_path / "cache"))
    # Drawing takes longer than a tiny run. test_report.py and the real commands do draw.
    monkeypatch.setenv("FDPO_TEST_NO_FIGURES", "1")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.byte_level_tokenizer()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def data_file(tmp_path):
    return tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.records(11))


@pytest.fixture
def common(model_dir, data_file):
    """The settings that every run needs. Test modules add their own."""
    return {"model_name_or_path": model_dir, "dataset_name": data_file}


@pytest.fixture
def ids(tokenizer):
    """The token ids of data_file."""
    return plain.tokenize(tokenizer, tiny.records(11))
