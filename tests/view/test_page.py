"""The pages of `fakeverbs view`, used in Firefox. main.rs provides trace.jsonl and released.jsonl."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

PROGRAMS = Path(os.environ["CONDA_PREFIX"], "bin")
HOSTILE = "</script><!--<script></text></svg><img src=x onerror=\"document.title='ran'\">&amp;'\u2028é"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.FirefoxOptions()
    options.binary_location = str(PROGRAMS / "FirefoxApp/firefox")
    options.add_argument("-headless")
    environment = {**os.environ, "LD_LIBRARY_PATH": str(PROGRAMS.parent / "lib")}
    with webdriver.Firefox(
        options, webdriver.FirefoxService(str(PROGRAMS / "geckodriver"), env=environment)
    ) as firefox:
        firefox.set_window_size(1300, 900)
        yield firefox


class Page:
    def __init__(self, browser, trace):
        self.browser = browser
        self.file = Path(f"{trace}.html").absolute()
        subprocess.run(["fakeverbs", "view", trace, "-o", self.file], check=True)
        browser.get(self.file.as_uri())

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def control(self, name):
        return self.find(f"#filters [name={name}]")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((it) => it.textContent)"
        return self.browser.execute_script(script, selector)

    def rows(self):
        return self.texts("svg [data-row]")

    def matching(self):
        return int(self.control("position").text.split()[-1])


def events(trace):
    return [json.loads(line) for line in Path(trace).read_text().splitlines()[1:]]


def write(trace, lines):
    Path(trace).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return trace


@pytest.mark.parametrize("trace", ["trace.jsonl", "released.jsonl"])
def test_the_first_picture_needs_no_script_and_equals_the_scripts_own(browser, trace):
    page = Page(browser, trace)
    stored = page.find("svg")
    browser.execute_script("window.first = arguments[0]; first.removeAttribute('xmlns')", stored)
    page.control("flush").click()
    page.control("flush").click()
    compare = """
        const shapes = (svg) => [svg, ...svg.querySelectorAll("*")].map((it) =>
            [it.tagName, [...it.attributes].map((a) => a.name + a.value).sort(), it.children.length || it.textContent]);
        return [first.isConnected, shapes(first), shapes(document.querySelector("svg"))]"""
    still_shown, first, drawn = browser.execute_script(compare)
    assert not still_shown
    assert first == drawn
    assert page.texts(".head text") == ["node1", "node2"]
    for kind in ["connection", "request"]:
        assert page.find(f"svg .{kind} path").size["width"] >= 400, "an arrow runs from one node to the other"
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


@pytest.mark.parametrize("trace", ["trace.jsonl", "released.jsonl"])
def test_every_event_is_a_row_and_every_failure_has_its_cause(browser, trace):
    page = Page(browser, trace)
    page.control("call").click()
    assert page.matching() == len(events(trace))
    failures = [event for event in events(trace) if "cause" in event and event.get("result") != "WR_FLUSH_ERR"]
    assert failures
    for failure in failures:
        page.control("nextFailure").click()
        while "misuse: " in page.texts(".chosen.failure text")[1]:
            page.control("nextFailure").click()
        assert failure["cause"] in page.texts(".chosen.failure text")
        assert failure["cause"] in page.find("#details").text


def post(number, node, qp, peer, **more):
    where = {"node": node, "device": "fake0", "object": f"qp {qp}", "peer": f"{peer}/fake0 qp 0x9"}
    return {"ns": 1000 * number, "kind": "verb", "name": "post_send", "detail": "SEND", "wr_id": number} | where | more


def test_rows_are_filtered_by_node_by_qp_and_by_text(browser):
    lines = [post(1, "a", "0x1", "b"), post(2, "a", "0x2", "c", args={"rkey": "0x77"}), post(3, "c", "0x1", "b")]
    page = Page(browser, write("three", lines))

    def shown():
        return [int(row.split()[-1], 16) for row in page.rows()]

    Select(page.control("node")).select_by_visible_text("c")
    assert shown() == [2, 3]
    Select(page.control("node")).select_by_visible_text("a")
    assert page.texts("[name=qp] option") == ["all", "a/fake0 qp 0x1", "a/fake0 qp 0x2"]
    Select(page.control("qp")).select_by_visible_text("a/fake0 qp 0x1")
    assert (shown(), page.texts(".head text")) == ([1], ["a", "b"])
    Select(page.control("node")).select_by_visible_text("all")
    page.control("text").send_keys("RKEY 0x77")
    assert shown() == [2]
    page.control("text").send_keys("7")
    assert page.control("position").text == "no row matches"


def test_text_from_the_trace_stays_text(browser):
    fields = dict.fromkeys(["kind", "name", "node", "device", "detail", "result", "cause"], HOSTILE)
    line = {"ns": 1, "object": f"qp {HOSTILE}", "args": {HOSTILE: HOSTILE}} | fields
    page = Page(browser, write("<b>&lt;", [line]))
    for _ in ["as stored", "as the script draws it"]:
        assert page.texts(".head text") == [HOSTILE]
        assert page.texts(".failure text")[-1] == HOSTILE
        page.find("#failures button").click()
    assert f"{HOSTILE} {HOSTILE}" in page.texts("#details")[0]
    assert page.texts("[name=node] option") == ["all", HOSTILE]
    assert (page.texts("img, b"), len(page.texts("script"))) == ([], 3)
    assert browser.title == "<b>&lt; - fakeverbs"


def test_a_long_trace_is_drawn_a_picture_at_a_time(browser):
    lines = [post(number, "a", "0x1", "b") for number in range(20_000)]
    lines[15_000] |= {"result": "ENOMEM", "cause": "the send queue is full"}
    page = Page(browser, write("long", lines))
    assert (len(page.rows()), page.matching()) == (200, 20_000)
    page.control("later").click()
    assert page.rows()[0].endswith(f"wr_id {200:#x}")
    page.control("page").send_keys(Keys.END)
    assert page.rows()[-1].endswith(f"wr_id {19_999:#x}")
    page.find("#failures button").click()
    assert page.texts(".chosen text")[-1] == "the send queue is full"
    assert len(page.rows()) == 200
