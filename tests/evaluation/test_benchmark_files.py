import hashlib
from dataclasses import replace

import pytest

from fdpo_ds import UserError
from fdpo_ds.evaluation.benchmark_files import BenchmarkFiles, Pinned
from tests.evaluation.service import Raw


def test_a_download_is_checked_and_kept(service, tmp_path):
    service.files = {"/v1/good": Raw(200, "text"), "/v1/gone": Raw(404)}
    pinned = Pinned("a/b.txt", f"{service.url}/good", hashlib.sha256(b"text").hexdigest())
    files = BenchmarkFiles(None, tmp_path)
    with pytest.raises(UserError, match=r"Cannot download .*404.* --data_dir"):
        files.get(replace(pinned, url=f"{service.url}/gone"))
    with pytest.raises(UserError, match="another hash"):
        files.get(replace(pinned, sha256="0"))
    files.get(pinned).write_text("damaged")
    assert files.get(pinned).read_text() == "text"
    service.files["/v1/good"] = Raw(404)
    assert files.get(pinned).read_text() == "text"
