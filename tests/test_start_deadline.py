"""A start may be slow, but not endless. The worker is real, and its loading is made to hang."""

import time

import pytest

from support.servers import is_gone, wait_for

STALL_S = 1
# In a real worker, before it loads. $STARTS says what its first and second starts do.
SITE = f"""
import fcntl, os, pathlib, subprocess, sys, time

def hang(seconds=600):
    time.sleep(seconds)

def compute(seconds={STALL_S * 1.5}):
    code = f"import time\\nend = time.time() + {{seconds}}\\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", code])

def spin():
    compute(600)

def download():
    with open("download", "wb", buffering=0) as file:
        for _ in range(15):
            file.write(bytes(4096))
            hang({STALL_S / 10})

def await_conversion():
    with open("entry.lock", "w"):
        hang({STALL_S * 1.5})

def await_download():
    (blobs := pathlib.Path("hub/models--a--b/blobs")).mkdir(parents=True)
    (blobs / "a.incomplete").touch()
    hang({STALL_S * 1.5})
    (blobs / "a.incomplete").unlink()

def be_slow():
    for step in compute, download, await_conversion, await_download:
        step()

if "octavo.worker" in sys.orig_argv:
    os.chdir(os.path.dirname(__file__))
    first, *_, second = os.environ["STARTS"].split() * 2
    step = second if os.path.exists("started") else first
    pathlib.Path("started").touch()
    globals()[step]()
"""


@pytest.fixture
def start(serve, backend_for, tiny, tmp_path):
    backend_for(tiny())
    (tmp_path / "sitecustomize.py").write_text(SITE)

    def start(starts, *flags):
        variables = {"PYTHONPATH": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "STARTS": starts}
        flags = f"--start-stall-timeout={STALL_S}", *flags
        return serve(*flags, environment=variables, wait=False)

    return start


@pytest.mark.slow
def test_a_slow_start_goes_on_and_a_replacement_that_hangs_ends_the_server(start):
    server = start("be_slow hang").wait_ready()
    time.sleep(STALL_S * 1.5)  # an idle worker that is ready is left alone
    assert server.complete().status_code == 200
    server.worker.kill()
    assert server.process.wait(30) == 1
    assert "made no progress for 1 s (--start-stall-timeout)" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_a_start_that_is_busy_for_ever_ends_at_the_deadline(start):
    server = start("spin", "--start-timeout=3")
    processes = [server.worker, *wait_for(server.worker.children)]
    assert server.process.wait(30) == 1
    assert "not ready after 3 s (--start-timeout)" in server.log.splitlines()[-1]
    assert all(map(is_gone, processes))
