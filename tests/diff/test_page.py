"""The comparison of two runs in the viewer's Config tab."""

import sys

from viewer.page_kit import PATIENCE, chromium, expect, serving

import steplog as sl
from steplog.viewer import make_app

MARKUP = "<img src=x onerror=alert(1)>"


def test_the_config_tab_compares_two_runs_and_follows_a_live_one(project, monkeypatch):
    project.commit({"train.py": "lr = 1\n"})
    project.run("third")
    with project.open("a") as run:
        for _ in range(3):
            sl.log_averaged(MARKUP, 1)
            run.step()
    project.write({"train.py": f"lr = '{MARKUP}'\n"})
    monkeypatch.setattr(sys, "argv", ["train.py", "--seed", "7"])
    faults = []
    with project.open("b") as run, serving(make_app([project.runs])) as url, chromium() as browser:
        sl.log_averaged(MARKUP, 1)
        run.step()
        run.flush()
        page = browser.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(f"{url}#tab=config&picked=1&run=a&run=b")

        def shows(section, selector, texts):
            found = page.get_by_role("region", name=section).locator(selector)
            expect(found).to_have_text(texts, timeout=PATIENCE)

        shows("Code", "del, ins", ["-lr = 1", f"+lr = '{MARKUP}'"])
        shows("Arguments", "tr > *", ["", "b", "a", "--seed", "7", "unset"])
        shows("Series", "p", [f"The same at all shared steps, up to 1: {MARKUP}."])
        sl.log_averaged(MARKUP, 5)
        run.step()
        run.flush()
        shows("Series", "tbody tr > *", ["step 2", MARKUP, "5", "1"])

        page.get_by_role("button", name="All", exact=True).click()
        expect(page.locator(".run-diff")).to_be_hidden(timeout=PATIENCE)
    assert faults == []
