from pathlib import Path

import pytest

from fdpo_ds import UserError
from fdpo_ds.runs import health
from fdpo_ds.runs.observer import Observer
from fdpo_ds.training.settings import TrainSettings
from fdpo_ds.training.train import run_training
from tests.ranks import RankError, on_ranks


def _parsed(settings):
    return TrainSettings.parse({name: str(value) for name, value in settings.items()})


def _events(settings):
    events = []

    class Listener(Observer):
        def __exit__(self, error_type, *_):
            events.append(("exit", self.folder.is_finished))

        def on_start(self, step):
            events.append(("start", step, self.record.total_steps))

        def on_step(self, step, metrics):
            assert self.folder.sound_steps()[-1] == {"step": step} | metrics
            events.append(("step", step))

        def on_evaluation(self, step, metrics):
            events.append(("evaluation", step, "eval_loss" in metrics))

        def on_save(self, step):
            events.append(("save", step))

        def on_end(self):
            events.append(("end", self.folder.is_finished))

    run_training(_parsed(settings), [Listener])
    return events


def test_an_observer_is_told_what_happens_on_rank_0_alone(common):
    settings = common | {"output_dir": "out", "global_batch_size": 6, "dataset_test_split": "train", "track_pairs": 0}
    steps = [("start", 0, 2), ("step", 1), ("save", 2), ("step", 2), ("evaluation", 2, True)]
    assert on_ranks(2, _events, settings) == [[*steps, ("end", False), ("exit", True)], []]


def _with_a_broken_end(settings):
    class Broken(Observer):
        def on_end(self):
            raise OSError("No room.")

    health.verdict = lambda *_: 1 / 0
    run_training(_parsed(settings), [Broken])


def test_no_failure_at_the_end_costs_the_model(common, capsys):
    on_ranks(2, _with_a_broken_end, common | {"output_dir": "out", "track_pairs": 0})
    assert Path("out/final/adapter_model.safetensors").exists()
    assert "goes on without the end of its Broken: No room." in capsys.readouterr().out


def _refused(settings):
    class Refuser(Observer):
        def __init__(self, *_):
            raise UserError("Not this run.")

    run_training(_parsed(settings), [Refuser])


def test_an_observer_can_refuse_a_run_before_anything_is_written(common):
    with pytest.raises(RankError, match="Not this run"):
        on_ranks(1, _refused, common | {"output_dir": "out"})
    assert not Path("out").exists()
