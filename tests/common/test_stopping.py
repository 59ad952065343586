import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LISTENER = """
import sys, time
from fdpo_ds.common.stopping import StopSignal
StopSignal.listen()
StopSignal.has_made_progress = sys.argv[1] == "True"
print(flush=True)
while not StopSignal.received:
    time.sleep(0.01)
print("still able to write", flush=True)
open("saving", "w")
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("has_made_progress", "environment", "second", "code"),
    [
        (False, {}, None, -signal.SIGINT),
        (True, {}, None, 0),
        (True, {}, signal.SIGTERM, 0),
        (True, {}, signal.SIGINT, 130),
        (True, {"TORCHELASTIC_RUN_ID": "none"}, signal.SIGTERM, 130),
    ],
)
def test_ctrl_c_waits_for_the_save_until_it_is_repeated(has_made_progress, environment, second, code):
    command = [sys.executable, "-c", LISTENER, str(has_made_progress)]
    process = subprocess.Popen(command, env=os.environ | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    # As a `| tee` does, which gets the same Ctrl-C.
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    while not Path("saving").exists() and process.poll() is None:
        time.sleep(0.01)
    if second:
        process.send_signal(second)
    if not code:
        process.stdin.close()
    assert process.wait(60) == code
