"""Injects the faults named in $FAULTS into a real worker."""

import itertools
import json
import os
import subprocess
import sys
import time


class InstantEngine:
    """Gives every request a token in each step, with no model. It is for timing the gateway.

    `scripts` maps a cache salt to a reply: the tokens that open it, and those that then repeat."""

    def __init__(self, tokens_per_s, scripts):
        from octavo.protocol.messages import Capacity

        self.capacity, self._left = Capacity(1 << 20, 16, 1), {}
        self.tokens_per_s, self._scripts = tokens_per_s, scripts

    def add(self, request):
        opening, words = self._scripts[request.cache_salt]
        tokens = itertools.chain(opening, itertools.cycle(words))
        self._left[request.id] = list(itertools.islice(tokens, request.sampling.max_tokens))[::-1]

    def abort(self, request_id):
        self._left.pop(request_id, None)

    def has_work(self):
        return bool(self._left)

    def step(self):
        from octavo.protocol.messages import Delta, Report, Stats

        deltas = [
            Delta(request_id, [left.pop()], finish_reason=None if left else "length")
            for request_id, left in self._left.items()
        ]
        self._left = {request_id: left for request_id, left in self._left.items() if left}
        time.sleep(len(deltas) / self.tokens_per_s)
        return Report(deltas, Stats(running=len(self._left)))

    def shutdown(self):
        pass


def inject(faults):
    from octavo.backends.paged import PagedBackend
    from octavo.engine import engine

    start, make = PagedBackend.start, engine.PagedEngine.__init__

    def slow_start(backend):
        if rate := faults.get("tokens_per_s"):
            return InstantEngine(rate, faults["scripts"])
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


def miscompile(fault):
    """For the fastest instruction set: a wrong softmax past 512 tokens, or a crash."""
    from octavo.backends.cpu.kernels import softmax
    from octavo.simd.compiler import kernel
    from octavo.simd.memory import store_float

    if "NUMBA_CPU_FEATURES" not in os.environ:
        crashes = fault == "crash"
        softmax.merge = kernel(lambda whole, part, rows: store_float(8, 0) if crashes else None)


if "octavo.simd.checks" in sys.orig_argv[-1]:
    if fault := json.loads(os.environ["FAULTS"]).get("miscompile"):
        miscompile(fault)
elif "octavo.worker" in sys.orig_argv:
    inject(json.loads(os.environ["FAULTS"]))
elif "serve" in sys.orig_argv and (lowered := json.loads(os.environ["FAULTS"]).get("limits")):
    from octavo.gateway import limits

    vars(limits).update(lowered)
