"""Stands in for vLLM on a card, in a real worker. $CARD may name a fault.

It has INC measure and write only when it is shut down, so a missed shutdown leaves no files.
"""

import json
import os
import sys
import time
from pathlib import Path


def note(**event):
    with open(os.environ["CARD_NOTES"], "a") as notes:
        print(json.dumps(event), file=notes)


def install(fault):
    from octavo.backends.vllm.backend import VllmBackend
    from octavo.protocol.messages import Capacity, Delta, Report, Stats

    class Card:
        capacity = Capacity(512, 128, 16)

        def __init__(self, backend):
            self.backend, self.waiting, self.prompts = backend, [], []
            note(event="start", pid=os.getpid(), **backend.arguments, **backend.environment)

        def add(self, request):
            self.waiting.append(request)

        def abort(self, request_id):
            pass

        def has_work(self):
            return bool(self.waiting)

        def step(self):
            if fault == "crash":
                os.abort()
            if fault == "endless" or not self.waiting:
                time.sleep(0.02)
                return Report([], Stats())
            request = self.waiting.pop(0)
            self.prompts.append(request.prompt)
            return Report([Delta(request.id, [65], finish_reason="length")], Stats())

        def shutdown(self):
            note(event="shutdown", prompts=self.prompts)
            config = json.loads(Path(self.backend.environment["QUANT_CONFIG"]).read_text())
            if config["mode"] == "MEASURE" and not fault:
                from support import gaudi

                folder, arguments = self.backend.model.source.folder, self.backend.arguments
                size, split = (
                    arguments["tensor_parallel_size"],
                    "enable_expert_parallel" in arguments,
                )
                gaudi.measure(folder, config, size, self.prompts, expert_parallel=split)

    VllmBackend.start = lambda backend: Card(backend)


if "octavo.worker" in sys.orig_argv:
    install(os.environ.get("CARD"))
