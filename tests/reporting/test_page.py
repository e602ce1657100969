"""The report in headless Chromium."""

import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from larm.reporting.highlighting import shown
from larm.reporting.report import write_report
from tests.reporting.made_up import HOSTILE, TASKS, made_up_run


@pytest.fixture(scope="module")
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if not path:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def open_report(chromium):
    page, troubles = chromium.new_page(offline=True), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda sent: sent.url.endswith("report.html") or troubles.append(sent.url))

    def open_report(run):
        page.goto(write_report(run).as_uri())
        return page

    yield open_report
    page.close()
    assert not troubles


def test_the_filters_and_controls(open_report, tmp_path):
    page = open_report(made_up_run(tmp_path))
    count, cards = page.locator("#count"), page.locator("#found article")
    expect(count).to_have_text("1 to 8 of 348")
    page.select_option("#step", "3")
    page.click("#next")
    expect(count).to_have_text("9 to 16 of 32")
    page.select_option("#status", "failed")
    expect(count).to_have_text("1 to 8 of 16")
    page.fill("#task", "task-2")
    expect(cards).to_have_count(4)
    expect(cards.first).to_contain_text("test_four AssertionError assert f() == 4")
    expect(cards.first).to_contain_text("the solution returned 5")
    expect(cards.first.locator(".k")).to_have_text(["def", "return"])
    page.fill("#task", "no such task")
    expect(count).to_have_text("No reply matches.")

    page.select_option("#recurring", label="task-3: 0 of 1, then 1 of 1")
    expect(page.locator("#early h3")).to_have_text("Step 0: 0 of 1 passed")
    expect(page.locator("#late h3")).to_have_text("Step 10: 1 of 1 passed")

    page.select_option("#critic-step", "0")
    view = page.locator(".critic-view:visible")
    expect(view).to_have_attribute("data-step", "0")
    view.locator("input").fill("1")
    expect(view.locator("output")).to_have_text(["· value 0.25 at token 1"] * 2)
    view.locator("button").click()
    expect(view.locator("output")).to_have_text(["· value 0.75 at token 2"] * 2)


def test_hostile_text_stays_text_also_on_a_narrow_screen(open_report, tmp_path):
    tasks = [replace(task, task_id=task.task_id + HOSTILE, prompt=HOSTILE) for task in TASKS]
    page = open_report(made_up_run(tmp_path, tasks=tasks, text=HOSTILE))
    page.set_viewport_size({"width": 360, "height": 700})
    page.select_option("#source", "train")
    for place in ("#found .reply", "#found .failure", "#found .prompt", ".replay span[title]"):
        assert shown(HOSTILE) in page.locator(place).first.text_content()
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
