"""The smaller commands, and what the command line must not need."""

import json
import os
import pty
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from hpcdl.cli.app import app
from tests.support import HPCDL

HEAVY = {"tensorflow", "keras", "h5py", "parsl", "mpi4py", "numpy"}


def test_help_validate_and_status_load_nothing_heavy(project):
    project.cli("init", "climate_forecast", "demo")
    project.workflow("steps: {a: {run: 'true'}}")
    project.run()
    for arguments in (["--help"], ["validate", "demo/workflow.yaml"], ["status"], ["run", "demo", "--dry-run"]):
        code = (
            "import atexit, sys; from hpcdl.cli.app import main; atexit.register(lambda: print(*sys.modules)); main()"
        )
        result = subprocess.run(
            [sys.executable, "-c", code, *arguments], cwd=project.folder, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        loaded = set(result.stdout.splitlines()[-1].split())
        assert "typer" in loaded
        assert not loaded & HEAVY


def test_init_copies_an_example_and_overwrites_nothing(project):
    project.cli("init", "ensemble")
    project.edit("steps:", "steps:  # mine", "ensemble/workflow.yaml")
    assert "exists already" in project.cli("init", "ensemble", code=2)
    assert "# mine" in (project.folder / "ensemble/workflow.yaml").read_text()
    assert "did you mean 'climate_forecast'?" in project.cli("init", "climate", code=2)
    assert "π ≈ 3.1" in project.cli("run", "ensemble/workflow.yaml")


def test_init_copies_subfolders_and_execute_bits_but_no_runs(tmp_path, monkeypatch):
    shipped, copy = tmp_path / "shipped/demo", tmp_path / "copy"
    modes = {"workflow.yaml": 0o444, "bin/solve": 0o555, "runs/demo/plan.json": 0o644, "bin/__pycache__/a.pyc": 0o644}
    for name, mode in modes.items():
        (shipped / name).parent.mkdir(parents=True, exist_ok=True)
        (shipped / name).touch(mode)
    monkeypatch.setattr("hpcdl.cli.init.shipped_folder", lambda name: shipped.parent)
    CliRunner().invoke(app, ["init", "demo", str(copy)], catch_exceptions=False)
    copied = {str(file.relative_to(copy)): file.stat().st_mode & 0o700 for file in copy.rglob("*") if file.is_file()}
    assert copied == {"workflow.yaml": 0o600, "bin/solve": 0o700}
    (copy / "workflow.yaml").unlink()
    assert "bin/solve exists already" in str(CliRunner().invoke(app, ["init", "demo", str(copy)]).exception)


def test_logs_of_attempts_and_following_them(project):
    project.workflow("""
        steps:
          a:
            retries: 1
            run: mkdir first && echo one && exit 1; echo two; touch waiting; until test -e open; do sleep 0.05; done; printf three
    """)
    project.run("--detach")
    project.wait_for_file("waiting")
    follower = project.start("logs", project.dir, "a", "-f")
    while follower.stdout.readline() != "two\n":
        assert follower.poll() is None
    project.write("open", "")
    assert project.finish(follower) == "three\n"
    assert project.cli("logs", project.dir, "a", "--attempt", 1).endswith("one\n")
    assert "no attempt 3" in project.cli("logs", project.dir, "a", "--attempt", 3, code=2)
    assert "did you mean 'a'?" in project.cli("logs", project.dir, "A", code=2)


def test_progress_is_a_live_table_on_a_terminal_and_plain_lines_elsewhere(project):
    project.workflow("""
        steps:
          a: {foreach: {i: {range: 4}}, cores: 64, run: until test -e seen; do sleep 0.05; done, timeout: 30s}
          b: {run: 'echo [red]x', after: a, show: true}
    """)
    screen, terminal = pty.openpty()
    environ = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([HPCDL, "run", "w.yaml"], cwd=project.folder, stdout=terminal, env=environ)
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):
        while True:
            shown += os.read(screen, 4096)
            if b"0/4" in shown:
                project.write("seen", "")
    os.close(screen)
    assert process.wait(10) == 0
    assert all(part in shown.decode() for part in ("\x1b[", "running", "/4", "needs a", "[red]x", "Done."))
    assert "\x1b" not in project.run("--force", "b")


@pytest.mark.slow
def test_nothing_needs_locks_and_status_writes_nothing(project):
    project.write(
        "nolocks.c",
        """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <errno.h>
        int fcntl64(int file, int command, void *argument) {
            /* F_GETLK to F_SETLKW, and the same on open file descriptions */
            if ((command >= 5 && command <= 7) || (command >= 36 && command <= 38)) { errno = ENOSYS; return -1; }
            return ((int (*)(int, int, void *))dlsym(RTLD_NEXT, "fcntl"))(file, command, argument);
        }
        int fcntl(int file, int command, void *argument) { return fcntl64(file, command, argument); }
        int flock(int file, int operation) { errno = ENOLCK; return -1; }
        int lockf(int file, int operation, long length) { errno = ENOLCK; return -1; }
        """,
    )
    try:
        subprocess.run(["cc", "-shared", "-fPIC", "-o", "nolocks.so", "nolocks.c"], cwd=project.folder, check=True)
    except FileNotFoundError:
        pytest.skip("there is no C compiler to build the library that breaks locks")
    library = (project.folder / "nolocks.so").rename(project.folder.with_name("nolocks.so"))
    project.write(
        "make.py",
        """
        import fcntl, h5py, sys
        try:
            fcntl.lockf(open(__file__), fcntl.LOCK_SH)
        except OSError:
            pass
        else:
            sys.exit("fcntl locks work")
        try:
            fcntl.flock(open(__file__), fcntl.LOCK_SH)
        except OSError:
            h5py.File(sys.argv[1] + "/x.h5", "w", locking=False)["x"] = [[1.0], [2.0]]
        """,
    )
    project.workflow("""
        steps:
          a: {run: python make.py $(self.out)}
          b: {convert: {files: $(steps.a.out)/x.h5, fields: {x: {source: x}}}}
    """)
    project.run(env={"LD_PRELOAD": str(library)})
    assert "Nothing to do" in project.run(env={"LD_PRELOAD": str(library)})
    before = {path: path.lstat().st_ctime_ns for path in project.dir.rglob("*")}
    assert json.loads(project.cli("status", project.dir, "--json"))["state"] == "done"
    project.cli("logs", project.dir, "a")
    assert {path: path.lstat().st_ctime_ns for path in project.dir.rglob("*")} == before


def test_a_damaged_or_newer_record_is_named(project):
    project.workflow("steps: {a: {run: 'true'}}")
    project.run()
    assert all(json.loads(record.read_text())["format"] == 1 for record in project.dir.rglob("*.json"))
    state = project.dir / "steps/a/state.json"
    state.write_text(state.read_text().replace('"format": 1', '"format": 99'))
    assert "state.json has format 99, which needs a newer hpcdl" in project.cli("status", code=2)
    state.write_text("{")
    assert "state.json is damaged" in project.run(code=2)


def test_a_long_line_is_shown_in_little_memory_and_without_its_secret(project):
    # The secret and an é lie across the borders of the pieces that are read.
    project.write(
        "long.py",
        "import os, sys\n"
        "sys.stdout.buffer.write(b'x' * (2**20 - 8) + os.environb[b'KEY'] + b'y' * (2**20 - 6))\n"
        "sys.stdout.buffer.write('é'.encode() * 50_000_000 + b'\\nlast')",
    )
    project.workflow("steps: {a: {run: python long.py, secrets: KEY}}")
    project.run(env={"KEY": "a-secret-word"})
    measure = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=open('shown', 'w'), check=True);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    argv = [sys.executable, "-c", measure, HPCDL, "logs", project.dir, "a"]
    assert int(subprocess.check_output(argv, cwd=project.folder, timeout=120)) < 100_000
    expected = f"{'x' * (2**20 - 8)}<hidden>{'y' * (2**20 - 6)}{'é' * 50_000_000}\nlast\n"
    is_whole = (project.folder / "shown").read_text().endswith(expected)
    assert is_whole
