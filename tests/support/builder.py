"""Builds cache entries without a new process for each, which would import the libraries again."""

import functools
import os
import pickle
import pkgutil
import subprocess
import sys

from octavo.diagnostics.errors import OctavoError

_THIS_PYTHON = sys.executable


def build(python, job):
    if python == _THIS_PYTHON:
        _, builder, draft, arguments = job
        pkgutil.resolve_name(builder)(draft, *arguments)
        return
    process = _lasting_process(python)
    pickle.dump(job, process.stdin)
    process.stdin.flush()
    if error := pickle.load(process.stdout):
        raise error


@functools.cache
def _lasting_process(python):
    return subprocess.Popen([python, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # libraries print
    while sys.stdin.buffer.peek():
        try:
            build(_THIS_PYTHON, pickle.load(sys.stdin.buffer))
            pickle.dump(None, replies)
        except OctavoError as error:
            pickle.dump(error, replies)
