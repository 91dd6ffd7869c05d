"""`hpcdl launch` and `script:` around the training: arguments, files, failures and refusals."""

import json
import signal

import pytest

NO_TRAINING = "never called fit or evaluate"


def test_the_script_gets_its_arguments_folder_and_exit_code(project):
    project.write("lib/helper.py", "WORD = 'beside'")
    project.write("lib/s.py", "import sys, helper; print(__name__, helper.WORD, sys.argv); sys.exit(7)")
    output = project.cli("launch", "-n", "2", "lib/s.py", "-n", "a b", "--site", "$(x)", code=7)
    assert output.count("__main__ beside ['lib/s.py', '-n', 'a b', '--site', '$(x)']") == 1


def test_a_missing_script_is_named(project):
    project.write("train.py", "")
    assert "trian.py: no such file; did you mean 'train.py'?" in project.cli("launch", "-n", "2", "trian.py", code=2)


def test_files_change_once_and_every_rank_can_read_them_at_once(project):
    project.write("s.py", """
        import os, pathlib, shutil, tempfile, time
        import h5py, numpy as np
        if os.environ["RANK"] == "0":
            time.sleep(0.3)
        os.mkdir("made")
        labels = " ".join(set("abcdefghij"))
        pathlib.Path("made/labels").write_text(labels)
        assert pathlib.Path("made/labels").read_text() == labels
        try:
            os.mkdir("made")
        except FileExistsError:
            print("exists", file=open("made/log", "a"))
        assert pathlib.Path("made/log").read_text() == "exists\\n"
        for number in range(20):
            drawn = np.random.default_rng().random(3) + np.random.rand()
            np.save("made/drawn.npy", drawn)
            assert (np.load("made/drawn.npy") == drawn).all()
        for mode, name in (("w", "a"), ("a", "b")):
            with h5py.File("made/f.h5", mode) as file:
                file[name] = [1]
        with h5py.File("made/f.h5") as file:
            assert list(file) == ["a", "b"]
        with tempfile.TemporaryDirectory() as own:
            pathlib.Path(own, "rank").write_text(os.environ["RANK"])
            assert pathlib.Path(own, "rank").read_text() == os.environ["RANK"]
            shutil.move(f"{own}/rank", "made/rank")
        shutil.copytree("made", "copy")
        shutil.rmtree("made")
        assert not os.path.exists("made")
    """)  # fmt: skip
    assert NO_TRAINING in project.cli("launch", "-n", "3", "s.py", code=2)
    assert project.lines("copy/log") == ["exists"] and project.lines("copy/rank") == ["0"]


def test_an_error_on_another_rank_is_shown_and_ends_all(project):
    project.write("s.py", "import os\nassert os.environ['RANK'] == '0', 'only here'")
    output = project.cli("launch", "-n", "2", "s.py", code=1)
    assert '[1]   File "s.py", line 2' in output and "AssertionError: only here" in output
    project.assert_nothing_left()


def test_ranks_that_part_ways_do_not_wait_for_ever(project):
    project.write("s.py", "import os\nif os.environ['RANK'] == '0':\n    os.mkdir('mine')")
    output = project.cli("launch", "-n", "2", "s.py", code=2)
    assert "s.py:3" in output and "rank 0 came to a change to a file, but rank 1 to the end of the script" in output


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 1)])
def test_a_signal_ends_the_ranks(project, number, code):
    project.write("s.py", "import time\nopen('started', 'w').close()\ntime.sleep(400)")
    process = project.start("launch", "-n", "2", "s.py")
    project.wait_for_file("started")
    process.send_signal(number)
    project.finish(process, code)
    project.assert_nothing_left()


def test_another_backend_is_refused(project):
    project.write("s.py", "import os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras")
    assert "s.py:3 cannot run data-parallel: its Keras backend is jax" in project.cli("launch", "s.py", code=2)


@pytest.mark.slow
def test_training_outside_fit_is_refused(project):
    """A refusal ends the process, so each case has a fork of its own."""
    project.write("s.py", """
        import os, sys
        import keras, tensorflow as tf

        def gradients():
            layer = keras.layers.Dense(1)
            with tf.GradientTape() as tape:
                loss = layer(tf.ones((1, 1)))
            return tape.gradient(loss, layer.weights), layer.weights

        def optimizer():
            keras.optimizers.SGD().apply(*gradients())

        def by_hand():
            found, weights = gradients()
            weights[0].assign_sub(found[0])

        def strategy():
            tf.distribute.MirroredStrategy().scope()

        for case in (gradients, optimizer, by_hand, strategy):
            if not os.fork():
                try:
                    case()
                finally:
                    os._exit(0)
            print(case.__name__, os.waitstatus_to_exitcode(os.wait()[1]))
    """)  # fmt: skip
    output = project.cli("launch", "-n", "1", "s.py", code=2)
    assert {"gradients 0", "optimizer 2", "by_hand 2", "strategy 2"} <= set(output.splitlines()), output
    assert output.count("a training loop of its own") == 2 and "MirroredStrategy" in output


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"script": "trian.py"}, "did you mean 'train.py'?"),
        ({"script": "python train.py"}, "script starts with a Python file"),
        ({"script": "train.py", "epochs": 3}, "cannot have epochs beside it"),
        ({"script": "train.py $(self.data)"}, "needs a folder in train.data"),
        ({"script": "train.py $(params.nope)"}, "params.nope"),
        ({"script": "train.py 'open"}, "bash cannot read"),
        ({"script": "train.py", "data": "nowhere"}, "there is no"),
    ],
)
def test_mistakes_in_a_step_are_found_before_it_runs(project, train, message):
    project.write("train.py", "")
    project.workflow(json.dumps({"steps": {"fit": {"train": train}}}))
    assert message in project.cli("validate", "w.yaml", code=2)


def test_a_step_passes_values_as_text_and_stages_its_folder(project):
    project.write("data/x.txt", "staged")
    project.write("my train.py", """
        import sys
        print(sys.argv[1:3], open(sys.argv[3] + "/x.txt").read(), "my project" in sys.argv[3])
    """)  # fmt: skip
    project.workflow("""
        params: {name: "a b; $HOME"}
        steps:
          fit:
            train: {script: [my train.py, $(params.name), 3, $(self.data)], data: data}
    """)
    assert NO_TRAINING in project.run(code=1)
    assert "['a b; $HOME', '3'] staged False" in project.all_logs()


@pytest.mark.slow
def test_a_script_starts_anew_when_one_of_its_inputs_changes(project):
    project.write("train.py", "")
    project.workflow("steps: {fit: {train: {script: train.py rate.txt}, inputs: rate.txt}}")
    assert "inputs: there is no" in project.run(code=2)
    for rate in ("1", "0.5", "0.5"):
        project.write("rate.txt", rate)
        project.run(code=1)
    assert len(list(project.dir.glob("steps/fit/versions/*"))) == 2


@pytest.mark.slow
def test_a_model_that_keras_cannot_save_is_warned_of_in_whole_sentences(project):
    project.write("train.py", """
        import keras, numpy as np

        class Wrapper(keras.Model):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner

            def call(self, x):
                return self.inner(x)

        model = Wrapper(keras.Sequential([keras.layers.Dense(1)]))
        model.compile("sgd", "mse")
        model.fit(np.ones((4, 1)), np.ones((4, 1)))
    """)  # fmt: skip
    project.workflow("steps: {fit: {train: {script: train.py}, resources: {nodes: 1}}}")
    project.run()
    (warning,) = [line for line in project.all_logs().splitlines() if "Keras cannot save the last model" in line]
    assert "must override `get_config()`" in warning and warning.endswith(".") and "Example" not in warning
