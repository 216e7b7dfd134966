"""Parts for vLLM that make its shutdown hard."""

import os
import signal
import threading
import time

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.cpu_worker import CPUWorker


class DeafScheduler(Scheduler):
    """Sends the engine core's SIGTERM to another thread, so that its idle loop sleeps on."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


class SlowWorker(CPUWorker):
    """Like one that saves FP8 measurements."""

    def load_model(self, *arguments, **options):
        _note(f"load on {self.vllm_config.load_config.device}")
        super().load_model(*arguments, **options)

    def shutdown(self):
        _note("shutdown began")
        time.sleep(15)
        super().shutdown()
        _note("shutdown finished")


def _note(event):
    with open(os.environ["WORKER_NOTES"], "a") as notes:
        print(event, file=notes)
