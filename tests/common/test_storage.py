import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from fdpo_ds import UserError
from fdpo_ds.common.storage import DamagedError, read_stored


class Record(BaseModel):
    name: str
    steps: list[int]


WHOLE = json.dumps({"format": 1, "name": "run \udc80", "steps": [1, 2]})


def read(text):
    Path("r.json").write_text(text)
    return read_stored(Path("r.json"), Record, "Restore it.", version=2)


def test_an_earlier_format_is_read_whole():
    assert read(WHOLE) == Record(name="run \udc80", steps=[1, 2])


def test_every_cut_and_every_wrong_shape_names_the_file_and_the_way_out():
    shapes = ["{}", "[]", "null", '{"format": "1"}', '{"format": 1}', WHOLE.replace("2]", "null]"), "[" * 100_000]
    for text in [WHOLE[:end] for end in range(len(WHOLE))] + shapes:
        with pytest.raises(DamagedError, match=r"^r.json is damaged \(.+\). Restore it.$"):
            read(text)
    with pytest.raises(DamagedError, match=r"none.json: No such file.*Restore it"):
        read_stored(Path("none.json"), Record, "Restore it.")


def test_a_later_format_is_not_called_damaged():
    with pytest.raises(UserError, match=r"r.json was written by a later") as raised:
        read('{"format": 3}')
    assert not isinstance(raised.value, DamagedError)
