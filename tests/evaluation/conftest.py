import shutil

import pytest

from tests import tiny
from tests.evaluation.fixtures import evaluate, refused  # noqa: F401


@pytest.fixture(scope="session")
def alpaca_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alpaca")
    for name in ("alpaca_eval_gpt4_baseline.json.gz", "alpaca_eval_clf.txt", "df_gamed.standin.csv"):
        shutil.copy(tiny.shared_data(f"alpaca_eval/{name}"), folder / name.replace(".standin", ""))
    return folder
