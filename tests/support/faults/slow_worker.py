"""A vLLM worker that, like one that saves FP8 measurements, is slow to shut down."""

import os
import time

from vllm.v1.worker.cpu_worker import CPUWorker


class SlowWorker(CPUWorker):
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
