"""A new setting needs only its `Effect`: identity, default folder and seed grouping follow from it."""

import runpy
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import create_model

from fdpo_ds.common.schema import Effect
from fdpo_ds.training import identity
from fdpo_ds.training import settings as training_settings
from fdpo_ds.training.settings import TrainSettings


def add_setting(effect, monkeypatch):
    """TrainSettings and `group_runs` as they would be with one more setting, `novel`, whose default is 0."""
    extended = create_model("Extended", __base__=TrainSettings, novel=(Annotated[int, effect], 0))
    for module in (training_settings, identity):
        monkeypatch.setattr(module, "TrainSettings", extended)
    # A fresh copy of the module, since it reads the effects when it is imported.
    return extended, runpy.run_module("fdpo_ds.reports.comparison")["group_runs"]


def recorded(settings):
    values, deciding = settings.model_dump(mode="json"), identity.deciding_settings(settings)
    record = SimpleNamespace(
        identity=deciding, measured=SimpleNamespace(train_fingerprint="", reference_fingerprint="")
    )
    return SimpleNamespace(name="run", settings=values, record=record, steps=[], snapshots=[])


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("effect", "changes_identity", "changes_folder", "averaged_with_another_seed", "is_a_new_sample"),
    [
        (None, True, True, False, False),
        (Effect.RESULT, True, True, False, False),
        (Effect.SEED, True, True, True, True),
        # The identity holds a fingerprint of the content in place of its name, so that files can move.
        (Effect.CONTENT, False, True, True, False),
        (Effect.EXECUTION, False, False, True, False),
        (Effect.BOOKKEEPING, False, False, True, False),
    ],
)
def test_a_new_setting_acts_as_declared(
    effect, changes_identity, changes_folder, averaged_with_another_seed, is_a_new_sample, monkeypatch
):
    before = TrainSettings.parse({})
    identity_before, folder_before = identity.deciding_settings(before), identity.run_folder(before).path
    extended, group_runs = add_setting(effect, monkeypatch)
    unset, changed, reseeded = map(extended.parse, [{}, {"novel": 1}, {"novel": 1, "seed": 7}])

    # While it is not set, a run is the one that it was before the setting existed.
    assert (identity.deciding_settings(unset), identity.run_folder(unset).path) == (identity_before, folder_before)
    assert (identity.deciding_settings(changed) != identity_before) == changes_identity
    assert (identity.run_folder(changed).path != folder_before) == changes_folder
    assert (len(group_runs([recorded(unset), recorded(reseeded)])) == 1) == averaged_with_another_seed
    assert (len(group_runs([recorded(unset), recorded(changed)])) == 1) == is_a_new_sample
