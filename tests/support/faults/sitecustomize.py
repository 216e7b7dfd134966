"""Injects the faults named in $FAULTS into a real worker."""

import json
import os
import subprocess
import sys
import time


def inject(faults):
    from octavo.backends.paged import PagedBackend
    from octavo.engine import engine

    start, make = PagedBackend.start, engine.PagedEngine.__init__

    def slow_start(backend):
        if faults.get("child"):
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        print("FAULT loading", file=sys.stderr, flush=True)
        time.sleep(faults.get("load_s", 0))
        return start(backend)

    def make_faulty(self, executor, *arguments, **options):
        forward, shutdown = executor.forward, executor.shutdown

        def faulty_forward(batch):
            time.sleep(faults.get("step_s", 0))
            if faults.get("crash_token") in batch.token_ids:
                os.abort()
            logits = forward(batch)
            logits[batch.token_ids[batch.logit_rows] == faults.get("nan_token")] = float("nan")
            return logits

        def loud_shutdown():
            time.sleep(faults.get("shutdown_s", 0))
            shutdown()
            print("FAULT shutdown", file=sys.stderr, flush=True)

        executor.forward, executor.shutdown = faulty_forward, loud_shutdown
        make(self, executor, *arguments, **options)

    PagedBackend.start, engine.PagedEngine.__init__ = slow_start, make_faulty


if "octavo.worker" in sys.orig_argv:
    inject(json.loads(os.environ["FAULTS"]))
