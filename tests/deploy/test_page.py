"""The page at `/`, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from support import models, servers

KEY = "open sesame"
MARKUP = """<img src=x onerror="document.title='run'"> it's $HOME <b>bold</b>"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(cache_dir, tmp_path_factory):
    log = tmp_path_factory.mktemp("page") / "log"
    server = servers.Server(models.SMOL, cache_dir, log, f"--api-key={KEY}")
    try:
        yield server.wait_ready()
    finally:
        server.close()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def locked(browser, server):
    page = browser.new_page(viewport={"width": 1100, "height": 680})
    page.set_default_timeout(60_000)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
    page.goto(server.url)
    yield page
    page.close()
    assert not faults


@pytest.fixture
def page(locked):
    give_key(locked, KEY)
    expect(locked.locator("#model")).to_have_text(models.SMOL)
    return locked


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def send(page, text, **sampling):
    for name, value in sampling.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answer(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".assistant").last.text_content()


def test_it_asks_for_the_key(locked):
    give_key(locked, "wrong")
    expect(locked.get_by_role("alert")).to_contain_text("not this server's API key")
    give_key(locked, KEY)
    expect(locked.locator("#login")).to_be_hidden()
    expect(locked.locator("#formats")).to_contain_text("cpu back end · int8 weights · fp8_e4m3")
    expect(locked.locator("#error")).to_be_empty()


def test_a_conversation(page):
    send(page, "What is the capital of France?", temperature=0, max_tokens=120)
    assert "Paris" in answer(page)
    send(page, "Suggest three things to see there.")
    assert "Eiffel" in answer(page)
    expect(page.locator("#first")).to_have_text(re.compile(r"^\d+ ms$"))
    expect(page.locator("#speed")).to_have_text(re.compile(r"^[\d.]+ tokens/s$"))
    expect(page.locator("#running")).to_have_text("0")
    if path := os.environ.get("SCREENSHOT"):  # for the README
        page.screenshot(path=path)
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("log")).to_be_empty()


def test_the_curl_command_gives_the_same_reply(page):
    send(page, MARKUP, temperature=1, seed=3, max_tokens=20)
    shown, command = answer(page), page.locator("#curl").text_content()
    assert KEY not in command
    environment = {"PATH": os.environ["PATH"], "OCTAVO_API_KEY": KEY}
    lines = subprocess.check_output(["bash", "-c", command], env=environment, text=True)
    chunks = [json.loads(line[6:]) for line in lines.splitlines() if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == shown


def test_markup_stays_text(page):
    def dictate(route):
        body = route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=json.dumps(body))

    page.route("**/chat/completions", dictate)
    send(page, MARKUP)
    assert answer(page) == page.locator(".user").text_content() == MARKUP
    assert page.locator("#log img, #log b, #curl img").count() == 0
    assert page.title() == "Octavo"


def test_stop_frees_the_request_and_the_gauges_follow(page, server):
    def prolong(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"min_tokens": 8000}))

    page.route("**/chat/completions", prolong)
    send(page, "Tell me a story.")
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#cache")).not_to_have_text("0.0%")
    expect(page.locator(".assistant")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#running")).to_have_text("0")
    assert answer(page)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == 1


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    send(page, "Hello", temperature=9)
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    expect(page.get_by_role("log")).to_be_empty()
