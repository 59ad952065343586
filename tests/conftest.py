import os

import pytest
import torch

from tests import tiny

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
