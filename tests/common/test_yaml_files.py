import random

import pytest
import yaml

from fdpo_ds import UserError
from fdpo_ds.common.yaml_files import parse_yaml


def multiplied(form):
    """Each level names the one before nine times."""
    levels = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 13)]
    return "\n".join(["a0: &a0 {k: v}", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (multiplied("[{}]"), "its aliases come to over"),
        (multiplied("{{<<: [{}]}}"), "its aliases come to over"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 50}]", "its aliases come to over"),
        ("a: &a [*a]", "nests more than 30"),
        ("[" * 2000, "recursion"),
        ("#" * 500_001, "over the limit"),
        ("grid:\n  seed: [1]\n  beta: 1\n  'seed': [2]", "line 4: it sets seed twice"),
        ("evaluations: [{judge: a, judge: b}]", "it sets judge twice"),
        ("seed: 042", "reads 042 in base 8"),
        ("label_values: [1:0, 0:1]", "reads 1:0 in base 8 or 60"),
        ("seed: !!int many", "invalid literal"),
        ("seed: !!bool many", "many"),
    ],
    ids=range(12),
)
def test_what_would_be_lost_or_grow_without_bound_is_refused(text, message):
    with pytest.raises(UserError, match=f"Cannot read r.yaml.*{message}"):
        parse_yaml(text, "r.yaml")


def test_dates_stay_as_written_and_aliases_work():
    text = "a: &a {day: 2024-07-26, odd: 2024-13-45, seed: 07}\nb: {<<: *a, seed: 2}"
    first = {"day": "2024-07-26", "odd": "2024-13-45", "seed": 7}
    assert parse_yaml(text, "r.yaml") == {"a": first, "b": first | {"seed": 2}}


def test_what_is_written_as_yaml_is_read_back():
    draw = random.Random(0)
    leaves = [None, True, 0, -42, 5e-7, "042", "1:30", "no", "2024-07-26", "é", "", [], {}]

    def value(depth):
        if depth == 0:
            return draw.choice(leaves)
        return draw.choice([[value(depth - 1)] * 2, {str(draw.choice(leaves)): value(depth - 1) for _ in range(3)}])

    for values in (value(3) for _ in range(20)):
        assert parse_yaml(yaml.safe_dump(values), "r.yaml") == values
