"""Serves a BERT embedder or cross-encoder on ONNX Runtime in int8, as a peer for retrieval.py.

    encoder_peer.py MODEL FOLDER PORT [--fused] [--streams N] [--at-a-time N]

FOLDER keeps the converted model. Texts are sorted by length, so that little is padding. With
--streams, that many batches run side by side, and share the cores. Needs the `bench` extra.
"""

import argparse
import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def convert(name: str, folder: Path) -> None:
    import onnx
    import torch
    import transformers
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    config = transformers.AutoConfig.from_pretrained(name)
    reranks = "SequenceClassification" in config.architectures[0]
    kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel

    class Pooled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = kind.from_pretrained(name, attn_implementation="eager")

        def forward(self, ids, mask, types):
            additive = (1.0 - mask[:, None, None, :].float()) * -1e4
            out = self.model(input_ids=ids, attention_mask=additive, token_type_ids=types)[0]
            return out if reranks else torch.nn.functional.normalize((out * mask[..., None]).sum(1))

    folder.mkdir(parents=True, exist_ok=True)
    exact, example = str(folder / "float32.onnx"), torch.ones(3, 2, 9, dtype=torch.int64).unbind()
    axes = {name: {0: "texts", 1: "tokens"} for name in INPUTS}
    torch.onnx.export(
        Pooled().eval(), example, exact, input_names=INPUTS, dynamic_axes=axes, dynamo=False
    )
    quantize_dynamic(exact, folder / "plain.onnx", per_channel=True)
    sizes = config.num_attention_heads, config.hidden_size
    optimize_model(exact, "bert", *sizes).save_model_to_file(exact)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(exact, folder / "fused.onnx", per_channel=True, extra_options=options)
    os.remove(exact)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def serve(args: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0)) // args.streams
    graph = args.folder / ("fused.onnx" if args.fused else "plain.onnx")
    session = onnxruntime.InferenceSession(graph, options)
    streams = ThreadPoolExecutor(args.streams)

    def infer(encodings):
        batch = np.zeros((3, len(encodings), len(encodings[0])), np.int64)
        for n, each in enumerate(encodings):
            batch[:, n, : len(each)] = each.ids, each.attention_mask, each.type_ids
        return session.run(None, dict(zip(INPUTS, batch, strict=True)))[0]

    def run(texts):
        encodings, size = tokenizer.encode_batch_fast(texts), args.at_a_time
        order = np.argsort([-len(each) for each in encodings])
        batches = [[encodings[n] for n in order[x : x + size]] for x in range(0, len(order), size)]
        outputs = map(infer, batches) if len(texts) == 1 else streams.map(infer, batches)
        return np.concatenate(list(outputs))[order.argsort()]

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

        def reply(self, payload):
            self.send_response(200)
            self.send_header("Content-Length", str(len(data := json.dumps(payload).encode())))
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            self.reply({"data": [{"id": args.model}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "query" in body:
                scores = run([(body["query"], text) for text in body["documents"]])[:, 0].tolist()
                self.reply({"results": [{"relevance_score": score} for score in scores]})
            else:
                vectors = (base64.b64encode(x).decode() for x in run(body["input"]))
                self.reply({"data": [{"embedding": vector} for vector in vectors]})

        def log_message(self, *_):
            pass

    ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("port", type=int, help="or 0, only to convert")
    parser.add_argument("--fused", action="store_true", help="with its transformer optimizer")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--at-a-time", type=int, default=4)
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    if not (args.folder / "tokenizer.json").exists():
        convert(args.model, args.folder)
    if args.port:
        serve(args)
