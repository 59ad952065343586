"""MLflow's own database, when it is half made, old, or has had things deleted."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
import sqlalchemy

from fdpo_ds import UserError
from fdpo_ds.runs.mlflow_store import connect, ensure_parent, failure
from tests.ranks import RankError, on_ranks


def _killed_at(words):
    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
    def kill(connection, cursor, statement, *_):
        if words in statement:
            os.kill(os.getpid(), signal.SIGKILL)

    connect()


def _start_run():
    return connect().get_run(ensure_parent(None, Path("study"))).info.status


@pytest.mark.parametrize("words", ["CREATE TABLE _alembic_tmp_experiments", "CREATE TABLE registered_models"])
def test_a_database_whose_making_was_killed_is_made_again(words):
    with pytest.raises(RankError):
        on_ranks(1, _killed_at, words)
    assert on_ranks(1, _start_run) == ["RUNNING"]
    assert Path("mlflow.db.unfinished-1").exists()


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    file = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{file}")
        connect()
    return file


@pytest.fixture
def database(empty_database, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    return shutil.copy(empty_database, tmp_path)


def test_the_experiment_can_be_given_by_its_id(database, monkeypatch):
    number = connect().create_experiment("mine")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", number)
    assert connect().get_run(ensure_parent(None, Path())).info.experiment_id == number
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "other")
    with pytest.raises(UserError, match="is the experiment mine, and MLFLOW_EXPERIMENT_NAME says other"):
        ensure_parent(None, Path())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "77")
    with pytest.raises(UserError, match="No Experiment with id=77"):
        ensure_parent(None, Path())


def test_a_deleted_run_is_replaced_and_a_deleted_experiment_is_named(database):
    client, first = connect(), ensure_parent(None, Path())
    assert ensure_parent(first, Path()) == first
    client.delete_run(first)
    second = client.get_run(ensure_parent(first, Path())).info
    assert second.lifecycle_stage == "active"
    client.delete_experiment(second.experiment_id)
    with pytest.raises(UserError, match=f"fdpo was deleted.*restore --experiment-id {second.experiment_id}"):
        ensure_parent(second.run_id, Path())


def test_an_old_schema_is_named_and_left_alone(database):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
    before = Path(database).read_bytes()
    with pytest.raises(UserError, match=r"out-of-date database schema.*mlflow db upgrade"):
        ensure_parent(None, Path())
    assert Path(database).read_bytes() == before


def test_a_cause_is_shown_without_secrets(monkeypatch):
    uri = f"postgresql://me:{quote('p@ss/word', safe='')}@127.0.0.1/db?sslpassword=sesame"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "abcdef123")
    said = f"{uri} refused p@ss/word, sesame, Bearer abcdef123, Basic bWU6cA== and https://store/x?signature=s1gned"
    assert failure("work", OSError(said), "Retry.") == (
        "MLflow cannot work (OSError: postgresql://…@127.0.0.1/db?… refused …, …, Bearer …, Basic … and "
        "https://store/x?…). Retry."
    )
