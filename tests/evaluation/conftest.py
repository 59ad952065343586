import pytest

from tests.evaluation import alpaca_files
from tests.evaluation.fixtures import evaluate, refused  # noqa: F401


@pytest.fixture(scope="session")
def alpaca_dir(tmp_path_factory):
    return alpaca_files.write(tmp_path_factory.mktemp("alpaca"))
