"""Measure how far a running server's predictions are from the float32 model's.

    fidelity.py MODEL --port 8000 [--topic execmodel] [--tokens 1024]

Scores prose with `echo` and `logprobs`. Over the last 1,024 positions it prints the mean KL
divergence and how often the top token agrees. The KL takes the server's top 20 tokens and the rest
as one bucket, so it is a little under the full one. The topic `specialnames` is long enough for
8,000 tokens. Needs torch and transformers.
"""

import argparse
import json
import urllib.request
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--topic", default="execmodel", choices=sorted(topics), metavar="TOPIC")
parser.add_argument("--tokens", type=int, default=1024)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = tokenizer(" ".join(topics[args.topic].split())).input_ids[: args.tokens]
base = f"http://127.0.0.1:{args.port}/v1"
served = json.load(urllib.request.urlopen(f"{base}/models"))["data"][0]["id"]
body = {
    "model": served,
    "prompt": ids,
    "echo": True,
    "logprobs": 20,
    "max_tokens": 1,
    "temperature": 0,
}
request = urllib.request.Request(
    f"{base}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
)
rows = json.load(urllib.request.urlopen(request))["choices"][0]["logprobs"]["top_logprobs"][1:][
    -1024:
]

with torch.no_grad():
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = model(torch.tensor([ids]), logits_to_keep=len(rows)).logits[0].double().softmax(-1)
id_of = {
    tokenizer.decode([i], clean_up_tokenization_spaces=False): i for i in range(len(tokenizer))
}

divergence = agreement = 0.0
for expected, row in zip(reference, rows, strict=True):
    listed = {
        id_of[text]: value for text, value in row.items() if text in id_of and "\ufffd" not in text
    }
    p, q = expected[list(listed)], torch.tensor(list(listed.values())).double().exp()
    p, q = (torch.cat([x, (1 - x.sum()).clamp_min(1e-6)[None]]) for x in (p, q))
    divergence += float((p * (p / q).log()).sum())
    agreement += max(listed, key=listed.get) == int(expected.argmax())
print(json.dumps({"kl": round(divergence / len(rows), 5), "top1": round(agreement / len(rows), 3)}))
