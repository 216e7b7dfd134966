"""`octavo run-batch`: its files, and real runs that are killed."""

import contextlib
import json
import os
import subprocess

import pytest

from octavo.cli.batch.ledger import Ledger
from octavo.diagnostics.errors import OctavoError
from support.servers import FAULTS, PYTHON, wait_for


def line(custom_id, url="/v1/completions", **body):
    row = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(row, ensure_ascii=False) + "\n"


THREE = line("a", prompt="Zoë\u2028") + line("b", prompt="Ann") + line(7, prompt="Zoë?")


def read(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def answer(tmp_path, out):
    """Answers each pending row with its own body, and returns their lines in the order asked."""

    def run(content, salt=b"", failing=()):
        (path := tmp_path / "in.jsonl").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        with contextlib.closing(Ledger(path, out, salt)) as ledger:
            asked = []
            for row in ledger.pending():
                asked.append(row.line)
                error = b'{"error": {"type": "server_error", "message": "No."}}'
                ledger.record(row, *((500, error) if row.line in failing else (200, row.body)))
            ledger.tidy()
        return asked

    return run


@pytest.mark.parametrize(
    "content",
    [
        THREE.replace("\n", "\r\n").encode("utf-8-sig"),
        THREE.replace("\n", "\r"),
        "\n" + THREE.replace("\n", " \n\n\ufeff"),
        THREE.replace('"method": "POST", ', "").rstrip(),
    ],
)
def test_files_as_people_save_them(answer, out, content):
    assert answer(THREE) == [2, 3, 1]  # those that share a prefix are neighbours
    clean = out.read_bytes()
    assert [row["custom_id"] for row in read(out)] == ["a", "b", 7]
    out.unlink()
    answer(content)
    assert out.read_bytes() == clean


def test_each_bad_line_gets_its_own_error(answer, out):
    bad = [
        (b'{"custom_id": "cut", "bo\n', None, "whole JSON object"),
        (line("latin", prompt="é").encode("latin-1"), None, "not UTF-8"),
        (b"[1]\n", None, "Expected `object`"),
        (b"[" * 10**6 + b"\n", None, "whole JSON object"),
        (line("long", prompt="x" * (17 << 20)).encode(), None, "over 8 MiB"),
        (b'{"custom_id": "bare", "body": {}}\n', "bare", "field `url`"),
        (line("get").replace("POST", "GET").encode(), "get", "must be POST"),
        (line("far", "https://a.test/v1/completions").encode(), "far", "must be a route"),
        (line("live", stream=True).encode(), "live", "cannot stream"),
        (line("b").encode(), "b", "Line 2 has the same custom_id"),
    ]
    assert len(answer(THREE.encode() + b"".join(data for data, _, _ in bad))) == 3
    pairs = zip(read(out)[3:], bad, strict=True)
    for number, (row, (_, custom_id, cause)) in enumerate(pairs, 4):
        assert (row["custom_id"], row["response"], row["error"]["line"]) == (
            custom_id,
            None,
            number,
        )
        assert row["error"]["message"].startswith(f"Line {number}: ")
        assert cause in row["error"]["message"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no requests"), (THREE.encode("utf-16"), "Line 1: It is not UTF-8"), ("[\n]", "whole")],
)
def test_a_file_with_no_request_stops_the_run(answer, out, content, cause):
    with pytest.raises(OctavoError, match=cause):
        answer(content)
    assert not out.exists()


def test_an_output_cut_anywhere_resumes_to_the_same_file(answer, out):
    answer(content := THREE + "nonsense\n")
    whole = out.read_bytes()
    for size in [*range(0, len(whole), 7), len(whole) - 1, len(whole)]:
        out.write_bytes(whole[:size] + b"\0" * (size % 2))
        assert len(answer(content)) == max(0, 3 - whole[:size].count(b"\n"))
        assert out.read_bytes() == whole


def test_only_failed_mended_and_new_rows_run_again(answer, out):
    answer(THREE + "nonsense\n", failing=[2])
    assert sorted(answer(line("new") + THREE + line("mended"))) == [1, 3, 5]
    assert [(row["custom_id"], row["error"]) for row in read(out)] == [
        (name, None) for name in ("new", "a", "b", 7, "mended")
    ]


def test_other_results_are_never_overwritten(answer, out, tmp_path):
    answer(THREE)
    for earlier, content, salt in [
        (out.read_bytes(), THREE.replace("Ann", "Bob"), b""),
        (out.read_bytes(), THREE, b"another model"),
        (THREE.encode(), THREE, b""),
        (b"notes", THREE, b""),
    ]:
        out.write_bytes(earlier)
        with pytest.raises(OctavoError, match="cannot be resumed"):
            answer(content, salt)
        assert out.read_bytes() == earlier
    out.unlink()
    first = contextlib.closing(Ledger(tmp_path / "in.jsonl", out, b""))
    with first, pytest.raises(OctavoError, match="Another batch is writing"):
        answer(THREE)


@pytest.mark.slow
def test_a_killed_run_resumes_and_agrees_with_the_server(serve, tiny, cache_dir, tmp_path, out):
    usual = {"temperature": 0, "max_tokens": 8}
    messages = [{"role": "user", "content": "Hello"}]
    text = "".join(
        line(f"r{n}", prompt=f"{n % 7} {n}", ignore_eos=True, **usual) for n in range(40)
    )
    text += line("chat", "/v1/chat/completions", messages=messages, n=3, **usual)
    text += line("claude", "/v1/messages", messages=messages, **usual)
    text += line("tokens", "/tokenize", prompt="Hello")
    text += line("invalid", prompt="a", temperature=-1) + line("lost", "/v1/nowhere")
    text += line("fatal", prompt=[299])
    (path := tmp_path / "in.jsonl").write_text(text)
    server = serve()
    command = [PYTHON, "-m", "octavo", "run-batch", "--model", tiny(), "-i", path, "-o", out]
    command += [f"--cache-dir={cache_dir}", "--max-num-seqs=2", "--api-key=unused"]

    def faults(**kinds):
        return os.environ | {"PYTHONPATH": str(FAULTS), "FAULTS": json.dumps(kinds)}

    with subprocess.Popen(command, env=faults(step_s=0.05)) as first:
        try:
            wait_for(lambda: out.exists() and out.read_bytes().count(b'"error":null}\n') > 3, 120)
        finally:
            first.kill()
    kept = {row for row in out.read_text().splitlines() if row.endswith('"error":null}')}
    done = subprocess.run(command, env=faults(crash_token=299), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "43 results and 3 errors" in done.stderr
    assert len(kept) < 40
    assert kept < set(out.read_text().splitlines())  # with their random ids, so not run again

    for request, result in zip(read(path)[:-1], read(out)[:-1], strict=True):
        reply, response = server.http.post(request["url"], json=request["body"]), result["response"]
        assert (result["custom_id"], response["status_code"]) == (
            request["custom_id"],
            reply.status_code,
        )
        for field in "choices", "content", "tokens", "error":
            assert response["body"].get(field) == reply.json().get(field)
    errors = [(row["error"]["line"], row["error"]["code"]) for row in read(out) if row["error"]]
    assert [number for number, _ in errors] == [44, 45, 46]
    assert errors[-1][1] == "worker_failed"
