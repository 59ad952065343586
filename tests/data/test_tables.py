import csv
import io
import json
from pathlib import Path

import pandas as pd
import pytest

from fdpo_ds import UserError, tokenize_pairs
from tests import tiny
from tests.data.test_sources import load

ROWS = [["NA", "null", "007"], ['say "a", b; c', " two\nlines", "1e3"], ["2024-01-02", "True", " nan"]]
RECORDS = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS]


def table(header=("prompt", "chosen", "rejected"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", table()),
        ("a.tsv", table(delimiter="\t")),
        ("a.csv", table(delimiter=";")),
        ("a.csv", table(quoting=csv.QUOTE_ALL)),
        ("a.csv", "\ufeff" + table().replace("\n", "\r\n")),
        ("a.csv", table([" Prompt", "CHOSEN ", "Rejected"])),
        ("a.csv", "Preferences, final\n\n" + table(rows=[ROWS[0], [], ["", "", ""], *ROWS[1:]]) + "\n\n"),
        ("a.csv", "sep=;\n" + table(delimiter=";")),
        ("a.csv", table(["", "prompt", "chosen", "rejected", ""], [[n, *row, ""] for n, row in enumerate(ROWS)])),
    ],
)
def test_tables_as_people_save_them(name, text, tokenizer):
    Path(name).write_bytes(text.encode())
    pairs, _ = load(name, tokenizer)
    assert pairs.rows.tolist() == [0, 1, 2]
    assert pairs.fingerprint() == tokenize_pairs(RECORDS, tokenizer).fingerprint()


@pytest.mark.parametrize("write", [json.dumps, lambda messages: messages])
def test_messages_in_cells(write, tokenizer):
    records = tiny.read_jsonl(tiny.ROOT / "fdpo_ds/data/demo/test.jsonl")
    pd.DataFrame(records).map(write).to_csv("a.csv")
    assert load("a.csv", tokenizer)[0].fingerprint() == tokenize_pairs(records, tokenizer).fingerprint()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table() + "a,b,c,d\n", "a.csv, line 6: 4 cells under 3 columns"),
        ("prompt, chosen, rejected\na, b, c\n", "line 2: a space follows every"),
        (table() + "a,b\n", "line 6: 2 cells"),
        (table() + 'a,"b,c\nd,e,f\n', "line 6: unexpected end of data"),
        (table(["prompt", "chosen", "Chosen"]), "line 1: two columns"),
        (table(["q", "good", "bad"], delimiter=";"), "The columns are q, good, bad"),
    ],
)
def test_broken_tables_are_named(text, message, tokenizer):
    Path("a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load("a.csv", tokenizer)
