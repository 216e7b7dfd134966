"""/v1/embeddings and /v1/rerank on a real server, against transformers."""

import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch
import transformers

from octavo.diagnostics.errors import OctavoError
from octavo.engine.pooling import PoolingEngine
from octavo.protocol.messages import PoolingRequest, Text
from support import encoders
from support.encoders import MOST_TOKENS, cosine_errors, prose
from support.servers import Server, wait_for

CLASSIFIER = transformers.AutoModelForSequenceClassification
TEXTS = prose(1, 14, 62, 63, 150, MOST_TOKENS - 2)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = encoders.save("bert", tmp_path_factory.mktemp("embedder"))
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": '[{"type": "Transformer"}, {"type": "Pooling", "path": "1_Pooling"}, '
        '{"type": "Normalize"}]',
        "1_Pooling/config.json": '\ufeff{"pooling_mode_mean_tokens": true}',
        "config_sentence_transformers.json": '{"prompts": {"query": "Find: "}}',
    }.items():
        (folder / name).write_text(content)
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return encoders.save("bert", tmp_path_factory.mktemp("reranker"), CLASSIFIER)


@pytest.fixture(scope="module")
def server(embedder, reranker, backend_for, cache_dir, tmp_path_factory):
    for folder in embedder, reranker:
        backend_for(folder, weights="int8").shutdown()
    log = tmp_path_factory.mktemp("pooling") / "log"
    models = {"OCTAVO_MODELS": f"{embedder},{reranker}"}
    started = Server("--weights=int8", cache_dir, log, environment=models)
    started.name = str(embedder)
    yield from started.as_fixture()


def embed(server, texts, **fields):
    return server.http.post("/v1/embeddings", json={"input": texts} | fields)


def vectors(server, texts, **fields):
    return np.array([item["embedding"] for item in embed(server, texts, **fields).json()["data"]])


def rerank(server, documents, path="/v1/rerank", **fields):
    return server.http.post(
        path, json={"query": "What is a name?", "documents": documents} | fields
    )


def logits(server, documents, **fields):
    results = rerank(server, documents, use_activation=False, **fields).json()["results"]
    return [x["relevance_score"] for x in sorted(results, key=lambda x: x["index"])]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@torch.no_grad()
def reference(folder, kind, *texts):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        kind.from_pretrained(folder),
    )
    inputs = (tokenizer(*x, truncation=True, return_tensors="pt") for x in zip(*texts, strict=True))
    return np.array([model(**each)[0][0].mean(0).numpy() for each in inputs])


def test_the_openai_client_gets_the_vectors_that_transformers_gives(server, embedder):
    reply = server.openai.embeddings.create(model=server.name, input=TEXTS)  # as base64
    got = np.array([item.embedding for item in reply.data])
    assert cosine_errors(got, reference(embedder, transformers.AutoModel, TEXTS)).max() < 0.001
    assert np.allclose(np.linalg.norm(got, axis=1), 1)
    assert np.array_equal(got, vectors(server, TEXTS))
    assert [item.index for item in reply.data] == [*range(len(TEXTS))]
    assert reply.usage.prompt_tokens == sum(len(text) + 2 for text in TEXTS)


def test_a_result_never_depends_on_its_batch(server):
    alone = np.concatenate([vectors(server, text) for text in TEXTS])
    documents = TEXTS[:-1]
    scores = np.concatenate([logits(server, [text]) for text in documents])
    orders = [np.random.default_rng(seed).integers(0, 5, 7 * seed + 1) for seed in range(6)]
    batches = [[TEXTS[n] for n in order] for order in orders]
    with ThreadPoolExecutor(6) as pool:
        embedded = pool.map(lambda batch: vectors(server, batch), batches)
        scored = pool.map(lambda batch: logits(server, batch), batches)
    for order, got, got_scores in zip(orders, embedded, scored, strict=True):
        assert np.array_equal(got, alone[order])
        assert np.array_equal(got_scores, scores[order])


def test_dimensions_and_prompts(server):
    whole, short = vectors(server, "Find: rivers"), vectors(server, "Find: rivers", dimensions=32)
    assert np.allclose(short, whole[:, :32] / np.linalg.norm(whole[:, :32]), atol=1e-6)
    assert np.array_equal(vectors(server, "rivers", prompt_name="query"), whole)
    assert "have 128" in refusal(embed(server, "a", dimensions=129))
    assert "are: query" in refusal(embed(server, "a", prompt_name="passage"))


def test_token_ids_are_taken_only_as_this_models_own(server):
    ids = server.http.post("/tokenize", json={"prompt": "rivers"}).json()["tokens"]
    for given in ids, [ids]:
        assert "check_embedding_ctx_length=False" in refusal(embed(server, given))
        got = vectors(server, given, model_token_ids=True)
        assert np.array_equal(got, vectors(server, "rivers"))
    assert "from 0 to 299" in refusal(embed(server, [300], model_token_ids=True))


def test_long_text_is_refused_unless_truncation_is_asked_for(server):
    fits = TEXTS[-1]
    for extra in "x", "x" * 100_000:
        message = refusal(embed(server, ["a", fits + extra]))
        assert "input.1 has" in message and '"truncate_prompt_tokens": -1' in message
    for asked in {"truncate_prompt_tokens": -1}, {"truncate": True}:
        assert np.array_equal(vectors(server, fits + "x", **asked), vectors(server, fits))
    got = vectors(server, fits, truncate_prompt_tokens=10)
    assert np.array_equal(got, vectors(server, fits[:8]))
    assert "documents.0, with the query, has" in refusal(rerank(server, [fits]))
    assert logits(server, [fits], max_tokens_per_doc=20) == logits(server, [fits[:20]])
    assert logits(server, [fits], max_tokens_per_doc=4000) == logits(server, [fits], truncate=True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"input": ["a", 1]}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"dimension": 3}, "dimension"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"truncation_side": "left"}, "truncation_side"),
    ],
)
def test_bad_fields_are_named(server, fields, param):
    assert refusal(server.http.post("/v1/embeddings", json={"input": "a"} | fields)).startswith(
        param
    )


def test_rerank_orders_documents_by_the_scores_that_transformers_gives(server, reranker):
    documents, query = prose(5, 40, 100, 300, 120), prose(0, 130)[1]  # so that both are cut
    expected = reference(reranker, CLASSIFIER, [query] * 5, documents)
    assert np.allclose(logits(server, documents, query=query, truncate=True), expected, atol=0.03)
    for path in "/v1/rerank", "/v2/rerank", "/rerank":
        given = [{"text": text} for text in documents]
        results = rerank(server, given, path, query=query, truncate=True, top_n=3).json()["results"]
        scores = [x["relevance_score"] for x in results]
        assert np.allclose(scores, 1 / (1 + np.exp(np.sort(-expected)[:3])), atol=0.01)
        assert scores == sorted(scores, reverse=True)
        assert all(x["document"] == given[x["index"]] for x in results)
    assert "document" not in rerank(server, ["a"], return_documents=False).json()["results"][0]
    assert "fewer" in refusal(rerank(server, ["a"] * 2000, query="a" * 5000, truncate=True), 413)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank"])
def test_the_documented_example_works_and_its_reply_has_the_schema(server, path):
    document = server.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        schema["additionalProperties"] = False
    operation = document["paths"][path]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    reply = server.http.post(path, json=example).json()
    jsonschema.Draft202012Validator(schema | document).validate(reply)


def test_a_model_for_another_task_names_the_one_that_can(server, embedder, reranker):
    assert f"{str(embedder)!r} can" in refusal(embed(server, "a", model=str(reranker)))
    assert f"{str(reranker)!r} can" in refusal(rerank(server, ["a"], model=str(embedder)))
    assert "it is for /v1/embeddings" in refusal(server.chat(model=str(embedder)))


def test_a_client_that_leaves_frees_the_worker(server):
    body = b'{"input": [%b]}' % b",".join([b'"%b"' % (b"a" * 190)] * 2000)
    labels = {"model_name": server.name}
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
        connection.sendall(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        wait_for(lambda: server.metric("vllm:num_requests_running", **labels) == 1)
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort", **labels))
    wait_for(lambda: server.metric("vllm:num_requests_running", **labels) == 0)


@pytest.mark.parametrize("backend", ["vllm", "hpu"])
def test_back_ends_that_only_generate_refuse_by_name(embedder, backend_for, backend):
    with pytest.raises(OctavoError, match=f"The {backend} back end only generates text"):
        backend_for(embedder, load=False, backend=backend)


class CountingEncoder:
    def __init__(self):
        self.steps = []

    def forward(self, texts):
        self.steps.append([len(text.token_ids) for text in texts])
        return [np.float32([np.inf if 9 in x.token_ids else len(x.token_ids)]) for x in texts]


def test_steps_mix_requests_and_starve_none():
    engine = PoolingEngine(encoder := CountingEncoder(), max_model_len=300, step_tokens=100)

    def add(request_id, *lengths, token=0):
        engine.add(PoolingRequest(request_id, [Text([token] * length) for length in lengths]))

    def ended():
        return {
            x.id: x.error or np.frombuffer(x.vectors, "f").tolist() for x in engine.step().deltas
        }

    add(0, 40, 41, 300, 42)
    add(1, 5)
    add(2, 6, token=9)
    assert ended() == {1: [5], 2: "The model's output was not finite."}
    assert encoder.steps[-1] == [40, 5, 6, 41]
    results = {}
    for request_id in range(3, 7):  # shorter requests keep coming, and each fills a step
        add(request_id, 100)
        results |= ended()
    assert results[0] == [40, 41, 300, 42]
    assert [300] in encoder.steps
