"""The page's log lines and failures."""

import json
import subprocess
import sys
import time

from store.mirror.test_mirror import moto_port, quick, s3
from viewer.page_kit import START, card, expect, press, ready, write_attempt

import steplog as sl

__all__ = ["moto_port", "s3"]

TRAINER = """
import sys, steplog as sl
with sl.Run(sys.argv[1], loggers=[], health=False) as run:
    for step in range(1, 7):
        sl.log(f"first {step}")
        sl.log_averaged("loss", step)
        run.step()
    run.flush()
    input()
"""
TRACEBACK = """Traceback (most recent call last):
  File "/home/someone/project/train.py", line 212, in forward_and_loss
ValueError: <b>bad</b> batch"""


def test_the_keyboard_goes_from_a_charts_step_to_its_log_lines_and_filters_them(visit, sweep):
    page = visit(sweep)
    ready(page, 3)
    card(page, "train/loss").get_by_label("Full width").press("Tab")
    expect(card(page, "train/loss").locator(".surface")).to_be_focused()
    press(page, "train/loss", "Home", "Shift+ArrowRight", "Enter")
    expect(page.locator(".line.focus .message")).to_have_text("line 20")  # Said in step 21.
    expect(page.locator(".line.focus")).to_be_in_viewport()

    page.get_by_label("Follow").check()
    lines = page.locator(".line .message")
    expect(lines.last).to_have_text("line 1000")
    page.get_by_role("button", name="Older lines").click()
    expect(lines).to_have_text([f"line {s}" for s in range(601, 1001)])
    page.get_by_label("Level").select_option("ERROR")
    expect(lines).to_have_text(["line 250", "line 500", "line 750", "line 1000"])
    page.get_by_label("Level").select_option("")
    page.get_by_label("Rank").fill("1")
    page.locator(".log").focus()
    page.keyboard.press("/")
    page.keyboard.type("LINE 99")
    expect(lines).to_have_text([f"line {s}" for s in (99, 991, 993, 995, 997, 999)])


def test_a_killed_attempts_lines_stay_above_the_resumed_ones_and_become_abandoned(visit, tmp_path):
    command = [sys.executable, "-c", TRAINER, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as job:
        try:
            page = visit(tmp_path, "tab=logs")
            lines = page.locator(".line .message").filter(has_not_text="resumes from")
            first = [f"first {step}" for step in range(1, 7)]
            expect(lines).to_have_text(first)
            still = visit(tmp_path, "tab=logs&step=5&follow=0")
            expect(still.locator(".line.focus .message")).to_have_text("first 5")
        finally:
            job.kill()
    with sl.Run(tmp_path / "a", loggers=[], health=False) as run:
        run.rewind(4)
        for step in 5, 6:
            sl.log(f"second {step}")
            sl.log_averaged("loss", step)
            run.step()
            expect(lines.last).to_have_text(f"second {step}")
    expect(page.locator("header .status")).to_be_hidden()
    expect(lines).to_have_text([*first, "second 5", "second 6"])
    for each in page, still:
        expect(each.locator(".abandoned .message")).to_have_text(["first 5", "first 6"])
        expect(each.locator(".abandoned .step")).to_have_text(["5", "6"])
    expect(page.locator("[data-begins]")).to_have_attribute(
        "data-begins", "attempt 2 resumed from step 4"
    )
    expect(still.get_by_role("button", name="Newer lines")).to_be_visible()


def test_following_takes_each_line_of_attempts_that_grow_at_once(visit, tmp_path):
    now = time.time()
    live = {"status": "running", "created": now, "heartbeat_timeout": 10**6}
    folders = [write_attempt(tmp_path / "a", **live)]
    for number in range(2, 6):
        side = {"role": "side", "append": True, "attached": {"name": f"actor/{number}"}}
        folders.append(write_attempt(tmp_path / "a", number=number, **live, **side))
    page, said = visit(tmp_path, "tab=logs"), []
    for i, folder in enumerate([*folders, *folders[::-1]]):
        line = {"time": now + i, "step": i, "rank": 0, "level": "INFO", "logger": "stdout"}
        with open(folder / "log-000001.jsonl", "a") as log:
            print(json.dumps(line | {"message": f"line {i}"}), file=log)
        said.append(f"line {i}")
        if i % 5 == 4:
            expect(page.locator(".line .message")).to_have_text(said)
    expect(page.locator(".line .source").nth(2)).to_have_text("actor/3")
    expect(page.locator(".line .level").first).to_have_text("stdout")


def test_a_failure_is_seen_first_and_its_traceback_has_the_whole_width(visit, tmp_path):
    folder = write_attempt(
        tmp_path / "bad",
        [(s, {"loss": s}) for s in range(1, 40)],
        logs=[(s, 0, "INFO", f"in step {s + 1}") for s in range(40)],
        status="failed",
        error=TRACEBACK,
        world_size=2,
    )
    line = {"time": START + 39.5, "step": 39, "rank": 1, "level": "ERROR", "logger": "steplog"}
    with open(folder / "log-000001.jsonl", "a") as log:
        print(json.dumps(line | {"message": TRACEBACK}), file=log)
    write_attempt(tmp_path / "good", [(1, {"loss": 1})])
    page = visit(tmp_path)
    page.set_viewport_size({"width": 760, "height": 800})
    strip = page.get_by_label("Failed runs")
    expect(strip.locator("strong")).to_have_text("Error in step 40 on rank 1")
    expect(strip.locator(".what")).to_have_text("ValueError: <b>bad</b> batch")
    assert strip.bounding_box()["y"] < card(page, "loss").bounding_box()["y"]

    strip.get_by_role("button", name="Log lines").click()
    expect(strip.get_by_label("Traceback")).to_be_in_viewport()
    expect(page.locator(".sought .message")).to_have_text(["in step 40", TRACEBACK])
    for text in strip.get_by_label("Traceback"), page.locator(".line .message").last:
        assert text.bounding_box()["width"] > 0.85 * page.locator("main").bounding_box()["width"]


def test_a_step_without_lines_says_so(visit, tmp_path):
    write_attempt(tmp_path / "a", logs=[(s, 0, "INFO", f"in step {s + 1}") for s in (9, 40)])
    page = visit(tmp_path, "tab=logs&step=40&follow=0")
    expect(page.locator(".line.focus .message")).to_have_text("in step 10")
    expect(page.locator(".toolbar").get_by_role("status")).to_contain_text("No line in step 40")


def test_a_run_behind_an_s3_url_is_charted_and_followed_up_to_its_failure(visit, s3, tmp_path):
    try:
        with quick()(tmp_path / "a", mirror=s3.url, loggers=[], health=False) as run:
            for step in 1, 2, 3:
                sl.log(f"in step {step}")
                sl.log_averaged("loss", 10 * step + 0.5)
                run.step()
            page = visit(f"s3://{s3.bucket}")
            expect(page.locator(".run .detail")).to_contain_text("step 3")
            expect(press(page, "loss", "End")).to_contain_text("30.5")
            page.get_by_role("button", name="Logs").click()
            lines = page.locator(".line .message")
            expect(lines).to_have_text(["in step 1", "in step 2", "in step 3"])
            raise OverflowError("too large")
    except OverflowError:
        expect(page.get_by_label("Failed runs")).to_contain_text("Error in step 4 on rank 0")
    expect(lines).to_have_count(4)
    expect(lines.last).to_contain_text("OverflowError: too large")
