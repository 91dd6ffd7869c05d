"""`make bench` rewrites the rows of what it has measured in full, and no others."""

import re

import psutil
import pytest

from benchmarks import __main__ as runner
from benchmarks import machine, results, table
from benchmarks.catalog import BENCHMARKS, Benchmark
from tests.clusters import wait_until

PAGE = """# Figures

| benchmark | what | result | aim | CPU cores |
|---|---|---|---|---|
| `before` | a | 1 | | old |
| `quick` | b | 2 | | old |
| `quick` | c | 3 | | old |
| `quicker` | d | 4 | | old |

| another | table |
|---|---|
| `quick` | stays |
"""
REPORT = "from benchmarks.results import *\nreport_ratio('a | b', (3, 2), 's', at_least(2))\n"
ROW = rf"| `quick` | a \| b | 1.50 (3.00 / 2.00 s) | ≥ 2, **missed** | {machine.cpu()} |"


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs benchmarks that are given as source, and returns the exit code and the page."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(*arguments, minutes=1, **sources):
        (page := tmp_path / "page.md").write_text(PAGE)
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        return runner.main(
            list(arguments), {name: Benchmark(name, minutes) for name in sources}, page
        ), page.read_text()

    return run


def test_its_rows_are_replaced_and_all_else_is_kept(bench):
    expected = PAGE.replace("| `quick` | b | 2 | | old |\n| `quick` | c | 3 | | old |", ROW)
    assert bench("quick", before=REPORT, quick=REPORT) == (0, expected)


def test_a_new_benchmark_is_added_at_the_end(bench):
    assert bench(new=REPORT) == (0, PAGE.replace("old |\n\n", f"old |\n{ROW.replace('quick', 'new')}\n\n"))


@pytest.mark.parametrize("source", [REPORT + "raise SystemExit('no Slurm')", "", REPORT + "report('x', float('nan'))"])
def test_a_failure_keeps_its_old_rows_and_the_next_still_runs(bench, source, capsys):
    code, page = bench(before=source, quick=REPORT)
    assert code == 1 and "| `before` | a | 1 | | old |\n" + ROW in page
    assert "before failed and keeps its old rows" in capsys.readouterr().err


def test_the_deadline_lets_it_tidy_up_and_ends_what_it_started(bench, tmp_path, capsys):
    source = f"""{REPORT}
import subprocess, time
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
try:
    time.sleep(60)
finally:
    Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
"""
    assert bench(quick=source, minutes=0.05) == (1, PAGE)
    assert "had not ended" in capsys.readouterr().err
    pid = int((tmp_path / "pid").read_text())

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "its child to end", 10)


def test_a_run_with_options_prints_its_rows_and_writes_none(bench, capsys):
    assert bench("quick", "--size", "1", quick=REPORT + "import sys\nassert sys.argv[1:] == ['--size', '1']") == (
        0,
        PAGE,
    )
    assert ROW in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["quick", "quik"], ["--size=1"], ["quick", "before", "--size=1"]])
def test_wrong_arguments_run_nothing(bench, arguments):
    assert bench(*arguments, before=REPORT, quick=REPORT) == (2, PAGE)


def test_figures_have_three_digits_and_aims_are_judged_unrounded():
    values = [0, 0.0812, 1.126, 9.996, 86.24, 202.8, 1_243_512, -2.5]
    assert " ".join(map(results.figure, values)) == "0 0.081 1.13 10.0 86.2 203 1,240,000 -2.50"
    assert [results.at_most(2).judge(value, " s") for value in (2, 2.001)] == ["≤ 2 s", "≤ 2 s, **missed**"]
    assert [results.at_least(80).judge(value, "%") for value in (80, 79.99)] == ["≥ 80%", "≥ 80%, **missed**"]


def test_every_script_is_listed():
    started_by_others = {
        "__main__",
        "convert_workers",
        "gpu_check",
        "simulated_agents",
        "step_time_limit",
        "step_time_ranks",
        "torch_step_ranks",
    }
    scripts = {
        ".".join(file.relative_to(machine.ROOT).with_suffix("").parts)
        for file in machine.ROOT.glob("benchmarks/**/*.py")
        if '__name__ == "__main__"' in file.read_text() and file.stem not in started_by_others
    }
    assert scripts == {benchmark.command.split()[0] for benchmark in BENCHMARKS.values()}


def test_every_benchmark_has_rows_and_a_method():
    assert list(dict.fromkeys(table.names(runner.PAGE))) == list(BENCHMARKS)
    headings = " ".join(re.findall(r"^### .*", runner.PAGE.read_text(), re.MULTILINE))
    assert re.findall(r"`(\w+)`", headings) == list(BENCHMARKS)
