import os
import subprocess
import sys

import pytest

from meshtrace.hardware.host.processes import cores_of

PINS_ITS_MAIN_THREAD = """
import os, sys, threading
threading.Thread(target=sys.stdin.read).start()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinities")
def test_an_engine_that_pins_its_main_thread_still_has_all_its_cores():
    command = [sys.executable, "-c", PINS_ITS_MAIN_THREAD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
        engine.stdout.readline()
        assert cores_of(engine.pid) == os.sched_getaffinity(0)
