"""What a browser shows of an ensemble's members, and of the files that a command writes."""

import pytest

from tests.report.records import WrittenRun, epochs
from tests.report.test_page import ATTACK, assert_well_drawn, facts

pytestmark = pytest.mark.xdist_group("report")


def rows(browser, title):
    cells = "[...e.querySelectorAll('tbody tr')].map(row => [...row.cells].map(cell => cell.textContent))"
    return dict(browser.each("figure", f"[e.firstChild.textContent, {cells}]"))[title]


def test_members_with_the_mean_and_spread_for_each_value(browser, tmp_path):
    run, members, files = WrittenRun(tmp_path), [], {}
    items = [
        {"seed": seed, "width": width, "act": act} for seed in (0, 1) for width in (64, 8) for act in ("a", ATTACK)
    ]
    for number, item in enumerate(items):
        lines = epochs(3)
        lines[-1]["val_loss"] = 1 + 2 * item["seed"] + 4 * (item["width"] == 8)
        members.append({"name": f"{number:04}", "item": item, "results": lines[-1]})
        files[f"{number:04}/metrics.jsonl"] = lines
    members[0]["results"] = members[0]["results"] | {"loss": None}
    failed = [{"name": "0008", "item": {"seed": 2, "width": 8, "act": "a"}}]
    run.step("fit", "ensemble", files=files | {"results.json": {"members": members, "failed": failed}})
    browser.open(run.draw())
    assert_well_drawn(browser)
    means = {row[0]: row[1:] for row in rows(browser, "Mean ± spread")}
    assert len(means) == 1 + 2 + 2 + 4 and means["all"] == ["8", "4 ± 2.2", "0.3333 ± 0 (of 7)"]
    assert [means[key][:2] for key in ("width=8", "width=64", "act=a", "width=8, act=a")] == [
        *(["4", "6 ± 1"], ["4", "2 ± 1"], ["4", "4 ± 2.2"], ["2", "6 ± 1"])
    ]
    assert rows(browser, "Members")[6] == ["0006", "1", "8", "a", "3", "7", "0.3333"]
    assert len(browser.each("svg[aria-label='val_loss by epoch'] path.line")) == 8
    assert "1 member failed, and no mean counts them: 0008 (seed=2" in browser.ask("document.body.innerText")
    assert browser.each("script, img") == []


def test_a_commands_numbers_and_curves(browser, tmp_path):
    run = WrittenRun(tmp_path)
    lines = [{"epoch": step // 3, "step": step, "residual": 2.0**-step, "phase": "a"} for step in range(9)]
    run.step("solve", files={"metrics.jsonl": [*lines, [1]], "results.json": [{"drag": 0.31, "token": "hidden"}]})
    run.step("many", files={f"000{item}/metrics.jsonl": [{"energy": item}, {"energy": 5}] for item in range(3)})
    run.step("silent", files={"results.json": [{"name": "hidden"}]})
    browser.open(run.draw())
    assert_well_drawn(browser)
    assert facts(browser)["drag"] == "0.31" and "hidden" not in browser.ask("document.body.innerText")
    assert [title for title in browser.each("h2") if "run" in title] == ["solverundone", "manyrundone"]
    assert "step" in browser.each("svg[aria-label=residual] text")
    assert len(browser.each("svg[aria-label=energy] path.line")) == 3
    assert "line" in browser.each("svg[aria-label=energy] text")
