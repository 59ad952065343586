import json
from pathlib import Path

from fdpo_ds.generation.replies import Reply, Request, Store


def test_damaged_lines_of_a_store_cost_only_their_own_replies():
    request, reply = Request("Why?", 1, 0), Reply("A", top_logps={"A": 0, "B": -float("inf")})
    Store(Path("store")).add(request, reply)
    (file,) = Path("store").rglob("*.jsonl")
    lines = [[request.key, {"text": 7}], [request.key, {"top_logps": []}], [[], {}], {}, None]
    file.write_bytes(b"\0\xff\n" + "".join(json.dumps(line) + "\n" for line in lines).encode() + file.read_bytes())
    assert Store(Path("store")).replies(request) == [reply]
