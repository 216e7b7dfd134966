"""Serve OpenVINO GenAI's continuous-batching pipeline to load.py, as a speed peer.

    genai_peer.py EXPORTED_MODEL_DIR PORT

That pipeline is the engine inside OpenVINO Model Server, which no package registry carries.
This is a measuring aid with just enough HTTP for load.py, not a design to follow.
"""

import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

sys.modules["openvino_telemetry"] = None  # no usage reports

import openvino_genai as genai  # noqa: E402

scheduler = genai.SchedulerConfig()
scheduler.cache_size, scheduler.enable_prefix_caching = 4, True
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")
arrivals = queue.Queue()


def run_engine():
    live, ids = [], count()
    while True:
        while not live or not arrivals.empty():
            body, outbox = arrivals.get()
            config = genai.GenerationConfig(
                max_new_tokens=body["max_tokens"],
                ignore_eos=True,
                do_sample=True,
                temperature=body["temperature"],
                top_p=body["top_p"],
                top_k=body["top_k"],
                apply_chat_template=False,
            )
            prompt = pipeline.get_tokenizer().encode(body["prompt"]).input_ids
            outbox.put(prompt.shape[1])
            live.append((pipeline.add_request(next(ids), prompt, config), outbox))
        pipeline.step()
        for handle, outbox in live:
            while handle.can_read():
                for output in handle.read().values():
                    for token in output.generated_ids:
                        outbox.put(token)
        live = [pair for pair in live if pair[0].get_status() == genai.GenerationStatus.RUNNING]


class Handler(BaseHTTPRequestHandler):
    def start(self):
        self.send_response(200)
        self.end_headers()

    def event(self, payload):
        self.wfile.write(f"data: {json.dumps(payload)}\n\n".encode())

    def do_GET(self):
        self.start()
        self.wfile.write(b'{"data": [{"id": "peer"}]}')

    def do_POST(self):
        body, outbox = (
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
            queue.Queue(),
        )
        arrivals.put((body, outbox))
        self.start()
        prompt_tokens = outbox.get()
        for _ in range(body["max_tokens"]):
            self.event({"choices": [{"text": str(outbox.get())}]})
        self.event(
            {"usage": {"prompt_tokens": prompt_tokens, "completion_tokens": body["max_tokens"]}}
        )

    def log_message(self, *args):
        pass


threading.Thread(target=run_engine, daemon=True).start()
ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
