"""Headers, uploads and upgrades: what a connection may ask of the server."""

import os
import signal
import time

import pytest

from support.bystanders import undisturbed


def test_the_bystanders_notice_a_stall(serve):
    server = serve()
    with undisturbed(server):
        assert server.complete().status_code == 200
    with pytest.raises(AssertionError, match="/livez took"), undisturbed(server):
        os.kill(server.process.pid, signal.SIGSTOP)
        time.sleep(1)
        os.kill(server.process.pid, signal.SIGCONT)
