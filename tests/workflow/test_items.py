"""`foreach`."""

import os
import shutil

import pytest

from hpcdl.errors import HpcdlError
from hpcdl.spec.foreach import expand


def contents(project, step="a"):
    return {folder.name: (folder / "v").read_text().strip() for folder in project.out(step).iterdir()}


def test_an_item_is_remembered_alone_and_keeps_its_number(project):
    project.workflow("""
        params: {v: [a, b, c]}
        steps:
          a:
            foreach: {v: $(params.v)}
            run: echo $(item.v) | tee -a ran > $(self.out)/v; echo $(self.out)/v > $(self.out)/path
    """)
    project.run()
    assert contents(project) == {"0000": "a", "0001": "b", "0002": "c"}
    assert (project.folder / (project.out("a") / "0001/path").read_text().strip()).read_text() == "b\n"
    project.run("--set", "v=[z, c, a]")
    assert contents(project) == {"0000": "a", "0002": "c", "0003": "z"}
    project.run("--set", "v=[b, z]")
    project.cli("clean", project.dir, "--yes")
    assert (project.folder / (project.out("a") / "0001/path").read_text().strip()).read_text() == "b\n"
    assert "Nothing is superseded" in project.cli("clean", project.dir)
    assert contents(project) == {"0001": "b", "0003": "z"}
    assert sorted(project.lines("ran")) == ["a", "b", "c", "z"]
    assert not any(path.is_symlink() for path in project.out("a").resolve().rglob("*"))


def test_products_ranges_and_globs_and_a_changed_file_reruns_its_item_alone(project):
    for name in ("f10", "f2"):
        project.write(f"in/{name}.txt", name)
    project.workflow("""
        steps:
          a:
            foreach: {file: {glob: in/*.txt}, n: {range: [1, 4, 2]}}
            run: echo $(cat $(item.file)) $(item.n) | tee -a ran > $(self.out)/v
    """)
    project.run()
    assert contents(project) == {"0000": "f2 1", "0001": "f2 3", "0002": "f10 1", "0003": "f10 3"}
    project.write("in/f2.txt", "new")
    assert "the file in/f2.txt changed" in project.run()
    assert contents(project) == {"0000": "new 1", "0001": "new 3", "0002": "f10 1", "0003": "f10 3"}
    project.write("in/f2.txt", "newer")
    project.run("--keep", "a")
    project.run()
    assert len(project.lines("ran")) == 6


def test_failed_items_are_retried_alone_or_allowed(project):
    project.workflow("""
        steps:
          a:
            foreach: {i: {range: 10}}
            retries: 1
            allow_failures: 10%
            run: |
              echo $(item.i) | tee -a ran > $(self.out)/v
              case $(item.i) in 3|7) echo unstable; exit 4;; 5) mkdir once && exit 1;; esac; true
    """)
    output = project.run(code=1)
    assert "2 of 10 items failed, 1 allowed (0003, 0007)" in output
    assert "item 0003 (i=3) exited with code 4\n  | unstable" in output
    assert sorted(project.lines("ran")) == sorted("0123456789357")
    assert not project.out("a").exists()
    assert project.cli("logs", project.dir, "a", "--item", 7) == "unstable\n" * 2
    project.edit("10%", "2")
    assert "8 items, 8 of them from before; 2 of 10 items failed" in project.run()
    assert sorted(contents(project).values()) == list("01245689")
    assert sorted(project.lines("ran")[13:]) == list("3377")


def test_a_bug_in_every_item_does_not_use_up_the_job(project):
    project.workflow("steps: {a: {foreach: {i: {range: 500}}, run: 'echo >> ran; false'}}")
    assert "the rest were not started" in project.run("--site", project.site(node={"cores": 2}), code=1)
    assert len(project.lines("ran")) < 15


def test_items_with_ranks_are_worlds_of_their_own_side_by_side(project):
    project.write("r.py", "from mpi4py import MPI\nprint(MPI.COMM_WORLD.allreduce(1))")
    project.workflow("""
        steps:
          a:
            foreach: {i: [0, 1]}
            ranks: 2
            timeout: 60s
            run: touch here$(item.i); until test -e here0 -a -e here1; do sleep 0.1; done; python r.py > $(self.out)/v
    """)
    project.run("--site", project.site(node={"cores": 4}))
    assert contents(project) == {"0000": "2", "0001": "2"}


def test_a_script_edited_between_items_stops_the_step(project):
    project.write("s.sh", 'echo old > "$1/v"\n')
    project.workflow("""
        steps:
          a:
            foreach: {i: {range: 3}}
            cores: 64
            run: bash s.sh $(self.out); test $(item.i) != 0 || sed -i s/old/new/ s.s?
    """)
    assert "s.sh changed while the items ran" in project.run(code=1)
    project.run()
    assert set(contents(project).values()) == {"new"}


def test_an_allowed_failure_is_not_repeated_by_the_next_job(project, faults):
    project.workflow("""
        steps:
          a: {foreach: {i: {range: 3}}, cores: 64, allow_failures: 1, run: echo $(item.i) >> ran; test $(item.i) != 0}
    """)
    faults.arm("item.kept", done=1)
    assert "1 of 3 items failed" in project.run()
    assert (faults.fired("item.kept"), project.lines("ran")) == (True, ["0", "1", "2"])


@pytest.mark.slow
def test_a_removed_item_is_made_again_and_the_step_is_not_done_until_then(project):
    project.workflow(
        "steps: {a: {foreach: {i: {range: 3}}, run: 'test ! -e broken; echo $(item.i) | tee -a ran > $(self.out)/v'}}"
    )
    project.run()
    shutil.rmtree(project.out("a") / "0001")
    project.write("broken", "")
    for _ in range(2):
        project.run(code=1)
    (project.folder / "broken").unlink()
    project.run()
    assert (len(contents(project)), sorted(project.lines("ran"))) == (3, list("0112"))


def test_a_deep_glob_leaves_out_the_run_and_takes_any_name(project):
    (project.folder / os.fsdecode(b"caf\xe9.txt")).write_text("x")
    project.workflow("steps: {a: {foreach: {f: {glob: '**/*.txt'}}, run: 'cp $(item.f) $(self.out)/copy.txt'}}")
    project.run()
    assert "Nothing to do" in project.run()
    (project.folder / os.fsdecode(b"th\xe9.txt")).write_text("x")
    assert "2 items, 1 of them from before" in project.run()


TABLES = {
    "plain": b'seed,name\n007,a b\n2,"c, d"\n',
    "spreadsheet": b"\xef\xbb\xbfseed;name;\r\n007;a b;\r\n;;\r\n2;c, d;\r\n",
    "title": b'My runs,\n\nseed, name\n007, a b\n2, "c, d"',
    "tabs in utf-16": "seed\tname\n007\ta b\n2\tc, d\n".encode("utf-16"),
    "pandas": b',seed,name\n0,007,a b\n1,2,"c, d"\n',
    "declared": b"sep=|\nseed|name\n007|a b\n2|c, d\n",
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_csv_file_as_people_save_it(tmp_path, table):
    (tmp_path / "t.csv").write_bytes(table)
    assert expand("t.csv", tmp_path) == [{"seed": "007", "name": "a b"}, {"seed": "2", "name": "c, d"}]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a,b\n1,2\n3\n", "t.csv:3: 1 cells"),
        ("a;b\n1;0,5\n", "t.csv:2: b is '0,5'"),
        ("a,a\n1,2", "two columns"),
        ("a\n", "no items"),
    ],
)
def test_a_bad_csv_file(tmp_path, table, message):
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(HpcdlError, match=message):
        expand("t.csv", tmp_path)


def test_thousands_and_a_row_of_totals_run_as_typed_but_with_a_warning(project):
    project.workflow("steps: {s: {foreach: m.csv, run: echo $(item.steps) >> ran}}")
    project.write("m.csv", "name,steps\nmean,1200\nsum,1.200\n")
    assert "warning" not in project.cli("validate", "w.yaml")
    project.write("m.csv", 'name,steps\nlow,"1,200"\nhigh,36000\nTotal,37200\n')
    shown = project.run()
    assert "warning: m.csv:2: steps is '1,200', which a command would not read as a number" in shown
    assert "line 4 looks like a row of totals" in shown
    assert sorted(project.lines("ran")) == ["1,200", "36000", "37200"]


LARGE = """
params: {n: 3}
steps:
  a:
    foreach: {i: {range: $(params.n)}}
    run: |
      test ! -e broken; echo $(item.i) | tee -a ran > $(self.out)/v
      cd $(self.out); touch f{1..70}; echo $(self.out)/v > path; ln -s $(self.out)/v link
  b:
    run: echo b >> ran; cat $(steps.a.out)/*/v > $(self.out)/all
"""


def stamps(project):
    """A file's ctime changes when it is linked, and a folder's when it is renamed."""
    out = project.out("a").resolve()
    return {path.relative_to(out): (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in out.rglob("*")}


def assert_has_items(project, count):
    assert contents(project) == {f"{i:04}": str(i) for i in range(count)}
    for folder in project.out("a").iterdir():
        mentioned = project.folder / (folder / "path").read_text().strip()
        assert mentioned.read_text() == (folder / "link").read_text() == (folder / "v").read_text()
    assert (project.out("b") / "all").read_text().split() == list(map(str, range(count)))


@pytest.mark.slow
def test_adding_items_to_a_large_output_leaves_the_others_untouched(project):
    project.workflow(LARGE)
    project.run()
    before, first = stamps(project), project.out("a").resolve()
    project.write("broken", "")
    project.run("--set", "n=4", code=1)
    assert stamps(project) == before and project.out("a").resolve() == first
    (project.folder / "broken").unlink()
    for count in (4, 5):
        project.run("--set", f"n={count}")
        assert before.items() < stamps(project).items() and (first / "0001/v").read_text() == "1\n"
        assert_has_items(project, count)
    assert os.readlink(first) == os.path.relpath(project.out("a").resolve(), first.parent)
    project.run()
    assert_has_items(project, 3)
    assert sorted(project.lines("ran")) == list("01234bbb")
    project.run("--set", "n=6")
    project.cli("clean", project.dir, "--yes")
    assert_has_items(project, 6)
    (project.out("a") / "0001/f7").unlink()
    project.run("--set", "n=7")
    assert project.lines("ran")[8:10] == ["5", "b"] and sorted(project.lines("ran")[10:]) == list("16b")


@pytest.mark.slow
@pytest.mark.parametrize("point", ["items.moving", "items.moved"])
def test_a_kill_while_a_large_output_moves_loses_no_item(project, faults, point):
    project.workflow(LARGE)
    project.run()
    faults.arm(point)
    project.run("--set", "n=4")
    assert faults.fired(point) and sorted(project.lines("ran")) == list("0123bb")
    assert_has_items(project, 4)
