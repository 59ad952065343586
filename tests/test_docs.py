import json
import re
import runpy

import pytest

from fdpo_ds import tokenize_pairs
from fdpo_ds.model.families import FAMILIES
from tests import tiny
from tests.ranks import on_ranks

DOCS = tiny.ROOT / "docs"
EXAMPLES = [
    code for page in sorted(DOCS.glob("*.md")) for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


def _run(code):
    exec(code, {})


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_python_examples_run(number):
    assert "assert" in EXAMPLES[number]
    on_ranks(2 if "PreferenceEngine" in EXAMPLES[number] else 1, _run, EXAMPLES[number])


def test_settings_reference_is_current():
    assert (DOCS / "settings.md").read_text() == runpy.run_path(DOCS / "make_settings.py")["page"]()


def test_every_packed_family_is_listed():
    assert [name for name in FAMILIES if f"`{name}`" not in (DOCS / "models.md").read_text()] == []


def test_links_lead_somewhere():
    for page in [tiny.ROOT / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_documented_layouts_are_recognised(tokenizer):
    blocks = re.findall(r"```jsonl\n(.*?)```", (DOCS / "data.md").read_text(), re.S)
    records = [json.loads(line) for block in blocks for line in block.splitlines()]
    assert [len(tokenize_pairs([record], tokenizer)) for record in records] == [1] * 12
