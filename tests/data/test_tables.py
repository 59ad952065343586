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
TSV = "prompt\tchosen\trejected\n"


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
        ("a.csv", "\ufeff" + table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:], quoting=csv.QUOTE_ALL)),
        ("a.csv", table(rows=ROWS[:1]) + table(["Prompt", "Chosen", "Rejected"], ROWS[1:])),
        ("a.csv", "sep=;\n" + table(delimiter=";")),
        ("a.csv", table(["", "prompt", "chosen", "rejected", ""], [[n, *row, ""] for n, row in enumerate(ROWS)])),
    ],
)
def test_tables_as_people_save_them(name, text, tokenizer):
    Path(name).write_bytes(text.encode())
    pairs, _ = load(name, tokenizer)
    assert pairs.rows.tolist() == [0, 1, 2]
    assert pairs.fingerprint() == tokenize_pairs(RECORDS, tokenizer).fingerprint()


def test_cells_that_only_resemble_a_header_or_a_stray_quote(tokenizer):
    rows = [["A synonym?", "question", "query"], ["chosen", '5" a\tb', "c"]]
    Path("a.tsv").write_text(table(rows=rows, delimiter="\t"))
    Path("raw.tsv").write_text(TSV + 'How long?\t5" or so\tsay "no"\n')
    assert len(load("a.tsv", tokenizer)[0]) == 2
    assert tokenizer.decode(load("raw.tsv", tokenizer)[0].ids(0)[2]) == 'say "no"</s>'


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
        (table() + table(["prompt", "rejected", "chosen"]), "line 6: this is a second header"),
        (table() + "\ufeff" + table(["text", "chosen", "rejected"]), "line 6: this is a second header"),
        (table() + table(["question", "chosen_response", "rejected_response"]), "line 6: this is a second header"),
        (TSV + 'a\t"b\tc\nd\te"\tf\n', "line 2: a quote makes one row of 2 lines"),
        (TSV + 'a\t"b\tc\nd\te\tf\ng\th"\ti\n', "line 2: a quote makes one row of 3 lines"),
        (TSV + 'a\t"Go."\tb\nc\tsay "no"\td\n', "enclose a cell in line 2 and are plain text in line 3"),
        (table() + table(["prompt", "winner", "loser"]), "line 6: this is a second header"),
        (table() + "\ufeff" + table(["text", "good", "bad"]), "line 6: a byte order mark starts another file"),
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


def test_a_whole_table_under_the_name_jsonl(tokenizer):
    pd.DataFrame(RECORDS).to_json("a.jsonl")
    with pytest.raises(UserError, match='orient="records"'):
        load("a.jsonl", tokenizer)
