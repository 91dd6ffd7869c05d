"""`run` steps on the local site."""

import json
import os
import sys
from pathlib import Path

import pytest

MEET = "touch {0}; for i in $(seq 300); do test -e {1} && exit; sleep 0.1; done; exit 1"


def test_steps_are_ordered_by_references_and_after(project):
    project.workflow("""
        steps:
          last: {run: echo last >> ran, after: [use]}
          use:
            foreach: {i: {range: $(steps.make.results.best.count)}}
            run: echo $(item.i) $(cat $(steps.make.out)/name) $(steps.make.results.best.rate) >> ran
            cores: 64
          make:
            run: |
              echo made > $(self.out)/name
              echo '{"best": {"count": 2, "rate": 0.5}}' > $(self.out)/results.json
    """)
    project.run()
    assert project.lines("ran") == ["0 made 0.5", "1 made 0.5", "last"]
    project.edit("best.rate", "best.rat")
    assert "w.yaml:5: steps.use.run: $(steps.make.results.best.rat)" in project.run(code=1)


@pytest.mark.slow
def test_independent_steps_run_side_by_side_within_the_cores(project):
    hold = "own=slot1; mkdir $own || { own=slot2; mkdir $own; }; sleep 0.3; rmdir $own"
    steps = {"a": {"run": MEET.format("a", "b")}, "b": {"run": MEET.format("b", "a")}}
    steps |= {name: {"run": hold, "after": ["a", "b"]} for name in "cdef"}
    project.workflow(json.dumps({"steps": steps}))
    project.run("--site", project.site(node={"cores": 2}))
    spans = [project.attempts(name)[0] for name in steps]
    assert max(sum(o["started"] <= span["started"] < o["ended"] for o in spans) for span in spans) == 2


def test_a_failure_stops_only_what_depends_on_it(project):
    project.workflow("""
        steps:
          bad: {run: "echo partial > $(self.out)/x; echo the cause >&2; (exit 3) | cat; touch went_on"}
          next: {run: touch went_on, after: bad}
          other: {run: sleep 0.5}
    """)
    output = project.run(code=1)
    assert "step bad failed: the command exited with code 3\n  | the cause" in output
    status = json.loads(project.cli("status", "--json"))
    assert status["state"] == "failed"
    assert [(step["state"], step["blocked_by"]) for step in map(status["steps"].get, ["bad", "next", "other"])] == [
        ("failed", []),
        ("waiting", ["bad"]),
        ("done", []),
    ]
    attempt = status["steps"]["bad"]["attempts"][0]
    diagnosis = {"cause", "rank", "node", "failures"}
    assert attempt.keys() == {"job", "outcome", "nodes", "restarts", "started", "ended", "message", "log", *diagnosis}
    assert (attempt["outcome"], attempt["nodes"], Path(attempt["log"]).read_text()) == ("error", ["n1"], "the cause\n")
    assert not project.out("bad").exists()
    assert not (project.folder / "went_on").exists()


@pytest.mark.slow
def test_retries_start_in_an_empty_folder_unless_resumable(project):
    command = "echo x >> $(self.out)/n; echo x >> {0}; test $(wc -l < {0}) = 3"
    project.workflow(f"""
        steps:
          plain: {{run: "{command.format("a")}", retries: 2}}
          kept: {{run: "{command.format("b")}", retries: 2, resumable: true}}
          short: {{run: "{command.format("c")}", retries: 1}}
          full: {{run: "echo x > /dev/full", retries: 5}}
    """)
    project.run(code=1)
    assert project.outcomes("plain") == project.outcomes("kept") == ["error", "error", "ok"]
    assert (project.outcomes("short"), project.outcomes("full")) == (["error", "error"], ["error"])
    assert [(project.out(name) / "n").read_text() for name in ("plain", "kept")] == ["x\n", "x\nx\nx\n"]


def test_env_and_setup_reach_the_command_and_no_later_step(project):
    project.workflow("""
        steps:
          a:
            env: {N: 4, OUT: $(self.out)}
            setup: ["M=$N$SITE", "greet() { echo hello; }", "ulimit -Sn 500", "echo setup >> setups"]
            foreach: {i: [1, 2]}
            run: test "$OUT" = $(self.out); echo $N $M $(greet) $(ulimit -n) >> ran
          b:
            after: a
            run: test $(ulimit -n) != 500; echo "${N-}${M-}$(python -c 'import sys; print(sys.prefix)')" >> ran
          c: {setup: echo no such module; false, run: touch never}
    """)
    output = project.run("--site", project.site(setup="export SITE=s"), code=1)
    assert project.lines("ran") == ["4 4s hello 500"] * 2 + [sys.prefix]
    assert project.lines("setups") == ["setup"]
    assert "setup exited with code 1\n  | no such module" in output


def test_a_timeout_ends_the_command_and_its_children(project):
    project.workflow("steps: {a: {run: 'sleep 600 & trap \"\" TERM; sleep 600', timeout: 0.5s}}")
    assert "ran past its timeout" in project.run(code=1)
    project.assert_nothing_left()


@pytest.mark.slow
def test_walltime_is_enforced_and_tried_three_times_without_progress(project):
    project.workflow("steps: {a: {run: sleep 600, resources: {walltime: 1s}}}")
    assert "give it a longer walltime" in project.run(code=1)
    assert project.outcomes("a") == ["walltime"] * 3
    project.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["", "ranks: 2", "foreach: {i: [1]}"])
def test_a_resumable_command_is_warned_and_goes_on_in_the_next_job(project, extra):
    project.write(
        "sim.py",
        """
        import os, pathlib, signal, sys, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        saved = pathlib.Path(sys.argv[1], os.environ.get("RANK", "0"))
        legs = int(saved.read_text()) if saved.exists() else 0
        if not legs:
            signal.sigwait([signal.SIGUSR2])
            time.sleep(0.3)
        saved.write_text(str(legs + 1))
        """,
    )
    project.workflow(f"""
        steps:
          a:
            run: python sim.py $(self.out); echo finished
            resumable: true
            signal: USR2
            resources: {{walltime: 12s}}
            {extra}
    """)
    project.run()
    assert project.outcomes("a") == ["walltime", "ok"]
    assert [file.read_text() for file in project.out("a").rglob("[01]")] == ["2"] * (2 if "ranks" in extra else 1)


def test_ranks_form_one_mpi_world_on_virtual_nodes_with_their_own_copies(project):
    project.write("data/file", "content")
    project.write(
        "ranks.py",
        """
        import json, os, sys
        from mpi4py import MPI
        names = "RANK WORLD_SIZE LOCAL_RANK HPCDL_NODE MASTER_ADDR MASTER_PORT".split()
        mine = [*map(os.environ.get, names), sys.argv[2], open(sys.argv[2] + "/file").read()]
        print("hello from", MPI.COMM_WORLD.rank)
        everyone = MPI.COMM_WORLD.gather(mine)
        if everyone:
            json.dump(everyone, open(sys.argv[1] + "/ranks", "w"))
        """,
    )
    project.workflow("""
        steps:
          a:
            run: python ranks.py $(self.out) $(self.data)
            ranks: all
            data: data
            resources: {nodes: 2, ranks_per_node: 2}
    """)
    project.run()
    ranks = json.loads((project.out("a") / "ranks").read_text())
    assert [row[:4] for row in ranks] == [[str(r), "4", str(r % 2), f"n{r // 2 + 1}"] for r in range(4)]
    assert len({tuple(row[4:6]) for row in ranks}) == 1
    copies = [row[6] for row in ranks]
    assert copies[0] == copies[1] != copies[2] == copies[3]
    assert all(row[7] == "content" and not row[6].startswith(str(project.folder)) for row in ranks)
    assert not any(map(os.path.exists, copies))
    assert project.cli("logs", project.dir, "a", "--rank", 2) == "hello from 2\n"


@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "signal 9"), ("sys.exit(5)", "code 5")],
)
def test_a_rank_that_dies_ends_the_others_and_is_named(project, fault, message):
    project.write(
        "r.py",
        f"import os, sys\nfrom mpi4py import MPI\nif MPI.COMM_WORLD.rank == 1: {fault}\nMPI.COMM_WORLD.Barrier()",
    )
    project.workflow("steps: {a: {run: [python, r.py], ranks: 3, resources: {nodes: 3}}}")
    output = project.run(code=1)
    assert "rank 1 of the command, on n2," in output
    assert message in output
    project.assert_nothing_left()


def test_threads_and_gpus_are_shared_out_and_the_users_setting_wins(project):
    project.workflow("""
        steps:
          ranks: {run: echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS >> ranks, ranks: all, resources: {nodes: 2}}
          items:
            after: ranks
            foreach: {i: {range: 6}}
            gpus: 2
            cores: 3
            run: mkdir "busy$CUDA_VISIBLE_DEVICES"; echo $CUDA_VISIBLE_DEVICES $MKL_NUM_THREADS >> items; sleep 0.2; rmdir "busy$CUDA_VISIBLE_DEVICES"
          own: {run: echo $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS > own, env: {OMP_NUM_THREADS: 7}, after: items}
    """)
    project.run("--site", project.site(node={"cores": 8}), env={"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    assert sorted(project.lines("ranks")) == ["4 2", "5 2", "6 2", "7 2"]
    assert set(project.lines("items")) == {"4,5 3", "6,7 3"}
    assert project.lines("own") == ["7 7"]


def test_setup_builds_on_env_and_its_functions_keep_their_values(project):
    project.workflow("""
        params: {box: 256}
        steps:
          a:
            env: {X: 1.10}
            setup: 'X=$X:more; sim() { echo $(params.box) $1 $X >> ran; }'
            foreach: {seed: [7]}
            run: sim $(item.seed)
          b: {run: [bash, -c, 'echo $@ >> ran', bash, 1.10, 0755, 1e6, true], after: a}
    """)
    project.run()
    assert project.lines("ran") == ["256 7 1.10:more", "1.10 0755 1e6 true"]


@pytest.mark.slow
def test_a_pipe_may_empty_but_a_process_left_behind_is_killed_and_named(project):
    project.workflow("steps: {a: {run: 'sleep 600 & echo late > >(sleep 1; cat > $(self.out)/v)'}}")
    assert "left behind were killed (sleep)" in project.run()
    assert (project.out("a") / "v").read_text() == "late\n"
    project.assert_nothing_left()


def test_a_modules_gpu_support_is_turned_off_only_for_hpcdls_own_ranks(project):
    """Cray's MPI aborts if it is on and the program was linked without it."""
    project.write("data/file", "")
    project.write(
        "hook/sitecustomize.py",
        """
        import os, sys
        if "hpcdl.data.staging" in sys.orig_argv:
            print(os.environ["MPICH_GPU_SUPPORT_ENABLED"], file=open("staging", "a"))
    """,
    )
    project.workflow(
        "steps: {a: {run: echo $MPICH_GPU_SUPPORT_ENABLED >> own, data: data, ranks: 1, resources: {nodes: 2}}}"
    )
    project.run(env={"MPICH_GPU_SUPPORT_ENABLED": "1", "PYTHONPATH": str(project.folder / "hook")})
    assert (project.lines("staging"), project.lines("own")) == (["0", "0"], ["1"])
