"""The worker outlives a bad request, and says why it fails."""

import asyncio
import json
import shutil
import signal

from octavo.config.settings import Settings
from octavo.gateway.worker_process import worker_process
from octavo.protocol.messages import Report, Request, Sampling
from support.servers import wait_for


def test_a_bad_request_ends_alone_and_its_cause_is_logged(tiny, backend_for, cache_dir, capfd):
    backend_for(tiny())
    requests = [
        Request(0, [1], Sampling(2, top_k=40.0)),
        Request(1, [1], Sampling(2, logit_bias={2**63: 1.0})),
        Request(2, [1], Sampling(2)),
    ]

    async def converse():
        endings = {}
        async with worker_process(Settings(model=str(tiny()), cache_dir=cache_dir)) as worker:
            for request in requests:
                worker.send(request)
            async for event in worker.events():
                if isinstance(event, Report):
                    endings |= {d.id: d.finish_reason for d in event.deltas if d.finish_reason}
                if 2 in endings:
                    break
        return endings

    assert asyncio.run(converse()) == {0: "error", 1: "error", 2: "length"}
    log = capfd.readouterr().err
    assert "Expected `int`, got `float` - at `$.sampling.top_k`" in log
    assert "OverflowError" in log


def test_a_float_top_k_is_honoured_and_a_native_crash_is_named(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "odd")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1.0, "top_p": "0.9"}))
    server = serve("--weights=bf16", model=folder)
    assert server.complete(temperature=2).json()["choices"] == server.complete().json()["choices"]
    server.worker.send_signal(signal.SIGSEGV)
    wait_for(lambda: "Segmentation fault" in server.log)
