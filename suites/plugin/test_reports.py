"""The Markdown and HTML reports, the latter in a real browser."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pytest_ckpt import Case, Result
from pytest_ckpt.core.result import ID_MARK
from pytest_ckpt.reports import terminal
from pytest_ckpt.reports.files import write_report
from suites.subjects import Net, by, load

HOSTILE = "<img src=x onerror=alert(1)> | *a* `b` ``` [c](d) </script>"


@pytest.fixture(scope="module")
def results(ckpt_roundtrip):
    def damage(fresh, path):
        with torch.no_grad():
            load(fresh, path).layers[0].weight[4, 1:3] = 0
        return fresh

    def raises(fresh, path):
        raise ValueError(HOSTILE + "\x1b[2J")

    tests = [
        ("sound", "torch"),
        ("sound", "pretrained"),
        ("one", by(load=damage)),
        ("two", by(load=damage)),
        (HOSTILE, by(load=raises)),
    ]
    return [ckpt_roundtrip(Case(name, Net), route=route, check=False) for name, route in tests]


def test_the_terminal_has_a_grid_and_groups_failures_by_cause(results):
    generated = [replace(result, nodeid=ID_MARK) for result in results[:4]]
    lines = terminal.summary(generated, 80, verbose=False)
    assert lines[:5] == [
        "roundtrip  torch   pretrained  mine",
        "           single  single      single",
        "sound      .       s",
        "one                            F",
        "two                            F",
    ]
    assert "2 failed with bits-changed: one/mine/single/roundtrip, two/mine/single/roundtrip" in lines
    assert [
        line for line in terminal.summary(generated, 32, verbose=False) if line.startswith("roundtrip")
    ] == [
        "roundtrip  torch   pretrained",
        "roundtrip  mine",
    ]


def test_markdown_keeps_names_and_messages_as_text(results, tmp_path):
    markdown_it = pytest.importorskip("markdown_it")
    write_report(tmp_path / "report.md", {"torch": "2"}, results)
    text = (tmp_path / "report.md").read_text()
    tokens = markdown_it.MarkdownIt().enable("table").parse(text)
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert HOSTILE in ["".join(child.content for child in children) for children in inline]
    assert any(f"ValueError: {HOSTILE}" in token.content for token in tokens if token.type == "fence")
    assert "\x1b" not in text


def test_the_json_report_opens_whole(results, tmp_path):
    write_report(tmp_path / "new" / "report.json", {}, results)
    assert [
        Result.from_dict(each)
        for each in json.loads((tmp_path / "new" / "report.json").read_text())["results"]
    ] == results


def test_a_stored_report_of_schema_1_still_opens():
    (stored,) = json.loads(Path(__file__).with_name("report-schema-1.json").read_text())["results"]
    result = Result.from_dict(stored)
    assert (result.outcome, result.findings[0].names, result.findings[0].maps[0].rows) == (
        "failed",
        ["bias"],
        ["999"],
    )


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    binary, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--no-first-run",
    ]
    for argument in [
        "--headless",
        "--disable-gpu",
        "--window-size=1200,900",
        *quiet,
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_works_in_a_browser(results, tmp_path, browser):
    def visible(selector):
        return [each for each in browser.find_elements("css selector", selector) if each.is_displayed()]

    write_report(tmp_path / "report.html", {"torch": "2"}, results)
    browser.get((tmp_path / "report.html").as_uri())
    assert [each.text for each in visible("tbody th")] == ["sound", "one", "two", HOSTILE]
    assert browser.find_elements("css selector", "img, link, script[src]") == []
    assert len(visible("svg")) == 1
    (stripe,) = visible("svg rect")
    assert [stripe.get_dom_attribute(name) for name in ("x", "y", "width")] == ["1", "4", "2"]

    visible("td a.failed")[1].click()
    assert browser.execute_async_script(
        "setTimeout(() => arguments[0](document.querySelector(':target').open))"
    )
    assert visible(":target .rerun")[0].text == results[3].rerun

    visible("input[value=failed]")[0].click()
    assert [each.text for each in visible("tbody th")] == ["sound"]
    visible("input[value=failed]")[0].click()
    visible("#search")[0].send_keys("layers.0.weight")
    assert [each.text for each in visible("tbody th")] == ["one", "two"]
    visible("#search")[0].send_keys(" nothing")
    assert visible("#none")


def test_a_narrow_terminal_keeps_each_check_beside_its_count():
    checks = dict.fromkeys(["outputs", "real weights"], "a reason")
    results = [Result("", "a", "torch", "single", "roundtrip", "failed", checks=checks)]
    assert terminal.summary(results, 60, verbose=False)[1] == "real weights (1)"


def test_the_summary_counts_checks_that_did_not_run_and_says_why_when_verbose():
    checks = {"tensors": "passed", "outputs": "no inputs are known"}
    results = [Result("", name, "torch", "single", "roundtrip", "passed", checks=checks) for name in "ab"]
    assert terminal.summary(results, 80, verbose=True) == [
        "checks that did not run (-v says why): outputs (2)",
        "  outputs (2): no inputs are known",
        "2 passed on weights alone: their outputs were not compared",
    ]
