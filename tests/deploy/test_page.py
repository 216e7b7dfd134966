"""The page at `/` and Swagger UI at `/docs`, in headless Chromium with no network.

$SCREENSHOTS names a folder for pictures. `conversation.png` there is docs/page.png."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from support import encoders, models, reciter, servers
from support.templates import trl_template

KEY = "open sésame"
LONG_NAME = "an-organisation/" + "A_Very_Long_Name" * 8
MARKUP = """<img src=x onerror="document.title='run'"> it's $HOME <b>bold</b>"""
CODE = 'def tag(name):\n    return f"<{name}>"  # ' + "a long remark, " * 12 + "\n"
MARKDOWN = f"""### Tags
Use **bold**, `<i>` and [a link](https://example.com/), not [this](javascript:alert(1)).

1. First
2. Second

```python
{CODE}```

| Name | Size |
|---|--:|
| one | 1 |

{MARKUP} ![picture](http://127.0.0.1:9/picture.png)"""
WIDTHS = 390, 768, 1280
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    log = tmp_path_factory.mktemp("page") / "log"
    yield from servers.Server(models.SMOL, cache_dir, log, f"--api-key={KEY}").as_fixture()


@pytest.fixture(scope="module")
def thinker(cache_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    replies = {
        "": f"I should show some code.\n</think>\n\n{MARKDOWN}",
        "MUSE": "Hm, what could anyone say?\n</think>",
    }
    template, markers = trl_template("qwen3_5_think"), ["</think>", "<think>"]
    model = reciter.save(folder / "model", replies, template, markers, 16384)
    name = f"--served-model-name={LONG_NAME}"
    yield from servers.Server(model, cache_dir, folder / "log", name).as_fixture()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium."
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser):
    """Afterwards, fails if a script threw, broke the page's policy or called anywhere else."""
    pages, faults = [], []

    def open_page(server, path="/", width=1100, **options):
        options["permissions"] = ["clipboard-read", "clipboard-write"]
        pages.append(page := browser.new_page(viewport={"width": width, "height": 700}, **options))
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        base = server.url + path.rpartition("/")[0]
        page.on("request", lambda sent: base in sent.url or faults.append(sent.url))
        if base != server.url:  # as behind a proxy
            page.route(
                "**", lambda route: route.continue_(url=route.request.url.replace(base, server.url))
            )
        page.goto(server.url + path)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


@pytest.fixture
def page(visit, server):
    give_key(page := visit(server), KEY)
    expect(page.locator("#model")).to_have_text(models.SMOL)
    return page


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def send(page, text, **sampling):
    for name, value in sampling.items():
        page.locator(f"#{name}").fill(str(value))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ended(page):
    """The last reply, once it is whole."""
    expect(button(page, "Stop")).to_be_hidden()
    return page.locator(".assistant").last


def copied(page, scope):
    button(scope, "Copy").click()
    expect(button(scope, "Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def add_to_requests(page, **fields):
    def add(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/chat/completions", add)


def expect_state(page, state, notice=""):
    expect(page.locator("#state")).to_have_text(state)
    expect(page.locator("#notice")).to_have_text(re.compile(notice or "^$"))
    photograph(page, f"state-{re.sub(r'\W+', '-', f'{state} {notice}')}")


def expect_accessible(page):
    tags = ["wcag2a", "wcag2aa", "wcag21aa", "wcag22aa"]
    results = Axe().run(page, options={"runOnly": tags})
    assert not results.violations_count, results.generate_report()


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png")


def test_it_asks_for_the_key(visit, server):
    page = visit(server, color_scheme="dark")
    expect_state(page, "Needs a key")
    expect(page.locator("#login")).to_contain_text("--api-key")
    expect(page.get_by_label("API key")).to_be_focused()
    give_key(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not this server's API key")
    expect_accessible(page)
    photograph(page, "wrong-key")
    give_key(page, KEY)
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#login")).to_be_hidden()
    expect(page.locator("#formats")).to_contain_text("cpu back end · int8 weights · int8")
    expect(page.locator("#error")).to_be_empty()


def test_a_conversation_is_kept_over_a_reload(page):
    send(page, "What is the capital of France?", temperature=0, max_tokens=120)
    expect(ended(page)).to_contain_text("Paris")
    send(page, "Write a Python function that adds two numbers.")
    expect(ended(page).locator("pre").first).to_contain_text("def ")
    expect(page.locator("#first")).to_have_text(re.compile(r"^\d+ ms$"))
    expect(page.locator("#speed")).to_have_text(re.compile(r"^[\d.]+ tokens/s$"))
    expect(page.locator("#running")).to_have_text("0")
    photograph(page, "conversation")

    page.get_by_label("System prompt").fill("Be brief.\nBe kind.")
    page.reload()
    expect_state(page, "Ready")
    expect(ended(page).locator("pre").first).to_contain_text("def ")
    with page.expect_request("**/chat/completions") as asked:
        send(page, "Thanks.", max_tokens=2)
    sent = asked.value.post_data_json
    assert [m["role"] for m in sent["messages"]] == ["system", *["user", "assistant"] * 2, "user"]
    assert (sent["messages"][0]["content"], sent["temperature"]) == ("Be brief.\nBe kind.", 0)
    expect(ended(page)).to_contain_text("Cut off at the limit")
    button(page, "New chat").click()
    page.reload()
    expect_state(page, "Ready")
    expect(page.get_by_role("log")).to_be_empty()


def test_the_curl_command_gives_the_same_reply_with_a_large_seed(page):
    seed = 2**63 - 3
    with page.expect_request("**/chat/completions") as asked:
        send(page, MARKUP, temperature="1,5", seed=seed, max_tokens=20)
    assert (asked.value.post_data_json["seed"], asked.value.post_data_json["temperature"]) == (
        seed,
        1.5,
    )
    shown, command = (
        copied(page, ended(page).locator("footer")),
        copied(page, page.locator("aside")),
    )
    assert KEY not in command
    environment = {"PATH": os.environ["PATH"], "OCTAVO_API_KEY": KEY}
    lines = subprocess.check_output(["bash", "-c", command], env=environment, text=True)
    chunks = [json.loads(line[6:]) for line in lines.splitlines() if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == shown


def test_only_stop_stops_a_reply(page, server):
    add_to_requests(page, min_tokens=4000)
    aborts = server.metric("vllm:request_success_total", finished_reason="abort")
    page.get_by_label("Message").fill("Tell me a story.")
    button(page, "Send").dblclick(delay=50)
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#cache")).not_to_have_text("0.0%")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(button(page, "Send")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(ended(page).locator(".note")).to_have_text("Stopped.")
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#running")).to_have_text("0")
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborts + 1

    send(page, "Another.")
    expect(page.locator(".answer").last).not_to_be_empty()
    page.reload()
    expect(ended(page).locator(".note")).to_have_text("Cut off when the page was left.")


@pytest.mark.parametrize("setting", [{"temperature": 9}, {"seed": "lucky"}])
def test_a_refusal_is_shown_and_the_message_is_kept(page, setting):
    send(page, "Hello", **setting)
    expect(page.get_by_role("alert")).to_contain_text(*setting)
    expect(page.get_by_label("Message")).to_have_value("Hello")
    expect(page.get_by_role("log")).to_be_empty()
    button(page, "New chat").click()
    expect(page.locator("#error")).to_be_empty()


def test_a_reply_with_no_answer_keeps_its_question(visit, thinker):
    page = visit(thinker)
    add_to_requests(page, logit_bias={models.EOS: 100})
    send(page, "Say nothing.", temperature=0)
    expect(ended(page).locator(".note")).to_have_text("The model's reply was empty.")
    page.unroute_all()
    send(page, "MUSE")
    expect(ended(page)).to_contain_text(re.compile("anyone say.*only its reasoning", re.DOTALL))
    expect(page.locator(".user")).to_have_text(["Say nothing.", "MUSE"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_markdown_is_formatted_and_markup_stays_text(visit, thinker, scheme):
    page = visit(thinker, color_scheme=scheme)
    send(page, MARKUP, temperature=0)
    reply = ended(page)
    expect(reply.locator("p").last).to_contain_text(f"{MARKUP} !picture")
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(reply.locator("h3, strong, li, td")).to_have_text(
        ["Tags", "bold", "First", "Second", "one", "1"]
    )
    expect(reply.locator("td").last).to_have_css("text-align", "right")
    expect(reply.get_by_role("link")).to_have_text(["a link", "picture"])
    assert page.locator("img, b, i").count() == 0
    assert page.title() == "Octavo"
    if scheme == "dark":  # as over plain HTTP to another machine
        page.evaluate("window.real = navigator.clipboard; delete Navigator.prototype.clipboard")
        button(reply.locator("figure"), "Copy").click()
        assert page.evaluate("real.readText()") == CODE
    else:
        assert copied(page, reply.locator("figure")) == CODE
        assert copied(page, reply.locator("footer")) == MARKDOWN
    expect_accessible(page)
    photograph(page, f"markdown-{scheme}")


@pytest.mark.parametrize("width", WIDTHS)
def test_the_newest_reply_stays_in_view(visit, thinker, width):
    page = visit(thinker, width=width)
    expect(page.locator("#model")).to_have_text(LONG_NAME)
    for text in "Hello.", "A line of a long message.\n" * 80 + "x" * 300, "Again.":
        page.get_by_label("Message").fill(text)
        button(page, "Send").click()
        expect(ended(page).locator("p").last).to_contain_text("picture")
        for part in ended(page).locator("footer"), page.locator("h1"), button(page, "Send"):
            expect(part).to_be_in_viewport(ratio=0.9)
        page.locator("#scroller").evaluate("scroller => scroller.scrollTo(0, 0)")
        for box in "html", "#scroller":
            assert page.locator(box).evaluate("box => box.scrollWidth - box.clientWidth") == 0
    page.locator("#scroller").evaluate("scroller => scroller.scrollTo(0, 1e6)")
    photograph(page, f"width-{width}")
    if width < 800:
        button(page, "Settings").click()
        photograph(page, f"settings-{width}")
    expect(page.get_by_label("Temperature")).to_be_in_viewport()


def test_it_follows_the_server_through_every_state(visit, serve):
    flags = "--served-model-name=first", "--speculation=none"
    first = serve(*flags, faults={"load_s": 2, "step_s": 0.2}, wait=False)
    servers.wait_for(first.status, 120)
    (loading := first.worker).suspend()
    page = visit(first, color_scheme="dark")
    add_to_requests(page, ignore_eos=True, logit_bias={"70": 100})
    expect_state(page, "Loading", "is loading")
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("Not sent. The model 'first' is loading.")
    loading.resume()
    expect_state(page, "Ready")
    expect(page.locator("#error")).to_be_empty()
    expect(page.locator("#model")).to_have_text("first")

    page.keyboard.press("Enter")  # the message was given back
    expect(page.locator(".answer")).not_to_be_empty()
    loading.kill()
    expect_state(page, "Restarting", "being restarted")
    expect(ended(page).locator(".note")).to_have_text("Cut off. The model's worker failed.")
    expect_state(page, "Ready")

    send(page, "Go on.")
    expect(page.locator(".answer").last).not_to_be_empty()
    first.process.terminate()
    expect_state(page, "Shutting down", "no new messages")
    first.close()
    expect_state(page, "Not connected", "cannot be reached")
    expect(ended(page).locator(".note")).to_contain_text("connection to the server was lost")
    expect(page.locator("#served")).to_have_text("")
    send(page, "Anyone?")
    expect(page.get_by_role("alert")).to_have_text("Not sent. The server cannot be reached.")
    expect_accessible(page)

    page.route("**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect_state(page, "Not connected", "A proxy answered 502")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Not sent. A proxy answered 502")
    page.unroute_all(behavior="wait")

    serve("--served-model-name=second", port=first.port)
    expect_state(page, "Ready")
    expect(page.locator("#model")).to_have_text("second")
    expect(page.locator("#error")).to_be_empty()


def test_the_choice_of_models_has_only_those_that_chat(visit, serve, tiny, tmp_path):
    names = [str(tiny()), str(tiny("qwen2"))]
    reranker = encoders.save("bert", tmp_path, transformers.AutoModelForSequenceClassification)
    server = serve(
        model="--port=0", environment={"OCTAVO_MODELS": ",".join([str(reranker), *names])}
    )
    page = visit(server, width=390)
    choice = page.get_by_label("Model")
    expect(choice.locator("option")).to_have_text(names)
    choice.select_option(index=1)
    page.reload()
    expect(choice).to_have_value(names[1])
    with page.expect_response("**/chat/completions") as replied:
        send(page, "Hello")
    assert (replied.value.status, replied.value.request.post_data_json["model"]) == (
        200,
        choice.input_value(),
    )
    expect(choice).to_be_in_viewport(ratio=1)
    photograph(page, "several-models")


def test_the_page_works_under_a_proxys_path(visit, thinker):
    page = visit(thinker, "/llm/")
    send(page, "Hello", temperature=0)
    expect(ended(page).locator("h3")).to_have_text("Tags")
    expect_state(page, "Ready")


def test_docs_sends_its_example_with_the_key(visit, serve):
    page = visit(serve("--api-key=sesame"), "/llm/docs")
    button(page, "Authorize").click()
    page.get_by_label("auth-bearer-value").fill("sesame")
    page.get_by_label("Apply credentials").click()
    button(page, "Close").last.click()
    route = page.locator(".opblock", has_text="/v1/chat/completions").first
    route.locator(".opblock-summary-control").click()
    button(route, "Execute").click()
    reply = route.locator(".live-responses-table .response")
    expect(reply.locator(".response-col_status")).to_have_text("200")
    expect(reply).to_contain_text('"chat.completion"')
    photograph(page, "docs-reply")
    page.evaluate("scrollTo(0, 0)")
    photograph(page, "docs")
