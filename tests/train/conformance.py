"""`conformance.py FRAMEWORK DATASET FOLDER`, on two ranks: what train/learner.py and train/framework.py promise.

A check notes what it finds wrong and goes on, as the other rank would wait for it in the next collective.
"""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.spec.train import TrainSpec
from hpcdl.train import checkpoint, outputs
from hpcdl.train.checkpoint import Checkpoint, Position
from hpcdl.train.framework import load_framework
from hpcdl.train.learner import OPTIMIZER, WEIGHTS, Setup
from hpcdl.train.param_server.layout import BufferLayout
from hpcdl.train.task import Task

MODELS = Path(__file__).with_name("conformance_models.py")
KEYS = {
    "numpy": {},
    "keras": {"xla": False},
    "torch": {"loss": "mse", "optimizer": {"name": "Adam", "lr": 0.003, "eps": 1e-3}},
}
BATCHES = [range(8), range(8, 13), range(13, 14), range(14, 22)]
"""The second is shared unevenly, and in the third one rank has no sample."""
CHECKS = {}
problems = []


def check(function):
    CHECKS[function.__name__] = function
    return function


def expect(holds, promise):
    if not holds:
        problems.append(promise)


def expect_close(found, wanted, promise, tolerance=0.0):
    """Of arrays by name, or in a list."""
    found, wanted = (dict(enumerate(one)) if isinstance(one, list) else one for one in (found, wanted))
    expect(wanted and found.keys() == wanted.keys(), f"{promise}: {list(found)} are not {list(wanted)}")
    for name in found.keys() & wanted.keys():
        first, second = np.ravel(found[name]), np.ravel(wanted[name])
        expect(first.shape == second.shape and np.allclose(first, second, 0, tolerance), f"{promise}: {name} differs")


def copied(arrays):
    return {name: np.array(array) for name, array in arrays.items()}


class Subject:
    """A learner that can be put back to its start, which is quicker than to make another."""

    def __init__(self, framework, spec, group, folder):
        self.framework, self.spec, self.group, self.folder = framework, spec, group, folder
        self.learner = learner = self.make_learner()
        self.variables = learner.variables
        self.learned = [weight.name for weight in learner.weights if weight.decay is None]
        self.layout = BufferLayout(learner.weights, "optimizer", "decay")
        self.flat = learner.flat_weights([buffer.weights for buffer in self.layout.buffers])
        self.samples = learner.data.dataset[:]
        # After a step, since an optimizer may make its variables only then.
        learner.begin(Position(), training=True)
        self.train([0])
        self._start = copied(learner.state_dict())

    def make_learner(self):
        return self.framework.make_learner(Setup(self.spec, Task("train", {}, self.folder, self.folder), self.group))

    def reset(self):
        self.learner.load_state_dict(copied(self._start), "the start")
        self.learner.begin(Position(), training=True)

    def share(self, step):
        rows = np.array(BATCHES[step][self.group.rank :: self.group.size], int)
        return Share({name: self.samples[name][rows] for name in "xy"}, rows, len(BATCHES[step]))

    def backward(self, step):
        return self.learner.backward(self.learner.load(self.share(step)), Position(0, step))

    def train(self, steps, learner=None):
        learner, losses = learner or self.learner, []
        for step in steps:
            losses.append(self.group.sum(learner.backward(learner.load(self.share(step)), Position(0, step))))
            learner.step()
        return losses

    def validate(self, steps):
        self.learner.begin(Position(), training=False)
        for step in steps:
            self.learner.evaluate(self.learner.load(self.share(step)), Position(0, step))
        return self.learner.metrics(final=True)

    def values(self, names=None):
        return copied(self.variables.read(names or self.variables.shapes()))

    def by_name(self, flats):
        values = {}
        for buffer, flat in zip(self.layout.buffers, flats, strict=True):
            parts = np.split(np.array(flat), np.cumsum([weight.size for weight in buffer.weights])[:-1])
            values |= {weight.name: part for weight, part in zip(buffer.weights, parts, strict=True)}
        return values


class Servers:
    """Two shard optimizers, used as a `ServerClient` and its servers use them."""

    def __init__(self, subject):
        spec, self._subject = subject.spec.model_copy(update={"strategy": "downpour"}), subject
        shares = subject.layout.cut(2, subject.learner.divisibility)
        self._shares = [[part for part in parts if part.span.rule == "optimizer"] for parts in shares]
        self.shards = [subject.framework.make_shard_optimizer(spec, 1) for _ in shares]
        expect(any(piece.start for part in shares[-1] for piece in part.span.pieces), "the test cuts a weight")
        weights, state = subject.flat.read(), {n: a for n, a in subject.values().items() if n.startswith(OPTIMIZER)}
        for shard, parts in zip(self.shards, self._shares, strict=True):
            shard.take_on([part.span for part in parts])
            shard.assign([weights[part.buffer][part.items].copy() for part in parts])
            places = shard.wanted({name: value.shape for name, value in state.items()})
            shard.load_state({name: state[name].reshape(-1)[slice(*at)].copy() for name, at in places.items()})

    def apply(self, gradients, unused=()):
        """The new weights by name, and the arrays as the shards returned them."""
        flats, answers = [np.array(flat) for flat in gradients], []
        for shard, parts in zip(self.shards, self._shares, strict=True):
            new = shard.apply([gradients[part.buffer][part.items].copy() for part in parts], unused)
            answers += new
            for part, values in zip(parts, new, strict=True):
                flats[part.buffer][part.items] = values
        return {n: a for n, a in self._subject.by_name(flats).items() if n in self._subject.learned}, answers

    def state(self, only_settings):
        values = {}
        for shard in self.shards:
            for name, (start, shape, piece) in shard.state(only_settings=only_settings).items():
                whole = values.setdefault(name, np.zeros(shape, piece.dtype))
                whole.reshape(-1)[start : start + piece.size] = piece.reshape(-1)
        return values


@check
def names_are_the_same_on_any_number_of_ranks(two, one):
    shapes, weights = two.variables.shapes(), two.learner.weights
    expect((shapes, weights) == (one.variables.shapes(), one.learner.weights), "one rank has the same variables")
    expect(all(w.name.startswith(WEIGHTS) and w.size == math.prod(shapes[w.name]) for w in weights), "weights' sizes")
    expect(sum(math.prod(shapes[name]) for name in two.learned) == 6 * 300 + 301 * 2, "all with gradients are listed")
    expect(set(two.learned) <= set(two.variables.finite), "weights with gradients must be finite")
    expect(any(name.startswith(OPTIMIZER) and shape for name, shape in shapes.items()), "the optimizer's are named")
    expect({name: value.shape for name, value in two.values().items()} == shapes, "values have their shapes")
    expect(json.loads(json.dumps(two.learner.choices)) == two.learner.choices, "choices are JSON")
    two.train([1])
    expect(math.isclose(two.learner.learning_rate(), 0.003, rel_tol=1e-6), "the learning rate")


@check
def later_steps_leave_what_was_read(two, one):
    named, flats = two.variables.read(two.variables.shapes()), two.flat.read()
    before, flats_before = copied(named), [np.array(flat) for flat in flats]
    two.train([1])
    expect_close(named, before, "variables that were read")
    expect_close(flats, flats_before, "flat weights that were read")
    expect(all((now != before[name]).any() for name, now in two.values(two.learned).items()), "a step changes weights")


@check
def writes_are_local_and_broadcasts_are_the_leaders(two, one):
    shapes = two.variables.shapes()
    given = {name: np.arange(math.prod(shapes[name]), dtype=float) + two.group.rank for name in two.learned}
    given |= {two.learned[0]: given[two.learned[0]].astype("float32")}  # which could be kept without a copy
    wanted = copied(given)
    two.variables.write(given)
    for array in given.values():
        array[:] = -1
    found = two.values(two.learned)
    expect_close(found, wanted, "what was written")
    expect(all((a.shape, a.dtype) == (shapes[n], "float32") for n, a in found.items()), "it is cast and reshaped")
    two.variables.broadcast(two.learned[1:])
    leaders = {name: wanted[name] - two.group.rank for name in two.learned[1:]}
    expect_close(two.values(two.learned), wanted | leaders, "after a broadcast")


@check
def two_ranks_train_as_one(two, one):
    expect_close(two.train(range(4)), one.train(range(4)), "the ranks' parts of the loss add up", 1e-5)
    expect_close(two.values(two.learned), one.values(one.learned), "the weights", 1e-5)
    expect_close(*two.group.all_gather(two.values()), "both ranks have the same variables")
    expect_close(two.learner.metrics(final=True), one.learner.metrics(final=True), "the metrics", 1e-5)


@check
def flat_gradients_are_the_slope_of_the_loss(two, one):
    before = two.values([weight.name for weight in two.learner.weights])
    two.backward(1)
    flats, unused = two.flat.gradients() if two.group.leads else ([], [])
    gradients = two.group.broadcast(two.by_name(flats) if flats else None)
    expect(not unused, "all weights were used")
    now, statistics = two.values(list(before)), before.keys() - set(two.learned)
    expect_close({n: now[n] for n in two.learned}, {n: before[n] for n in two.learned}, "backward alone")
    if two.group.leads:
        expect_close({n: gradients[n] for n in statistics}, {n: now[n] for n in statistics}, "the statistics' values")
    for name in two.learned:
        length, ends = np.linalg.norm(gradients[name]), []
        for sign in (1, -1):
            two.variables.write(before | {name: before[name].ravel() + sign * 0.01 * gradients[name] / length})
            ends.append(two.validate([1])["val_loss"])
        expect(math.isclose((ends[0] - ends[1]) / 0.02, length, rel_tol=0.01), f"the slope along {name}")


@check
def flat_weights_are_the_variables(two, one):
    names = [weight.name for weight in two.learner.weights]
    flats = two.flat.read()
    expect([(f.shape, f.dtype) for f in flats] == [(e.shape, e.dtype) for e in two.layout.empty()], "their types")
    expect_close(two.by_name(flats), two.values(names), "read")
    for hand_over in (False, True):
        given = two.layout.empty()
        for new, old in zip(given, flats, strict=True):
            new[:] = old + 1 + hand_over
        wanted = two.by_name(given)
        two.flat.write(given, hand_over=hand_over)
        for buffer, flat in zip(two.layout.buffers, given, strict=True):
            if buffer.rule == "decay" or not hand_over:
                flat[:] = -1
        expect_close(two.values(names), wanted, f"written with hand_over={hand_over}")


@check
def statistics_decay_as_declared(two, one):
    decays, ends = {weight.name: weight.decay for weight in two.learner.weights if weight.decay is not None}, []
    expect(0.75 in decays.values(), "the model's moving mean is listed")
    for shift in (0, 4):
        two.reset()
        two.variables.write({name: value + shift for name, value in two.values(list(decays)).items()})
        two.train([1])
        ends.append(two.values(list(decays)))
    expect_close(ends[1], {name: ends[0][name] + 4 * decay for name, decay in decays.items()}, "what is kept", 1e-5)


@check
def metrics_are_sums_that_can_be_added(two, one):
    learner, losses = two.learner, two.train([0])
    learner.begin(Position(0, 1), training=True)
    losses += two.train([1])
    expect(math.isclose(learner.metrics(final=True)["loss"], np.average(losses, weights=[8, 5]), rel_tol=1e-5), "loss")
    before, both = two.values(), two.validate([1, 2])
    expect("val_loss" in both and all(name.startswith("val") for name in both), "the names in validation")
    parts = [two.validate([step]) and copied(learner.metric_sums()) for step in (1, 2)]
    expect_close(two.values(), before, "validation changes no variable")
    learner.set_metric_sums(parts[two.group.rank])
    expect_close(learner.metrics(final=False), both, "the metrics of added sums", 1e-5)
    learner.set_metric_sums({})
    expect(not any(np.any(value) for value in learner.metric_sums().values()), "what is not given becomes zero")


@check
def a_checkpoint_resumes_exactly_and_on_other_ranks(two, one):
    two.train([0, 1])
    arrays = two.learner.state_dict()
    expect(bool(arrays) == two.group.leads, "only the leader has the arrays")
    two.train([2, 3])  # the saver writes while training goes on
    path = two.group.broadcast(arrays and checkpoint.write(two.folder, Checkpoint(Position(0, 2), {}, arrays)))
    wanted, metrics, new = two.values(), two.learner.metrics(final=True), two.make_learner()
    for subject, learner in ((two, new), (one, one.learner)):
        learner.load_state_dict(checkpoint.read(path).arrays if subject.group.leads else {}, str(path))
        learner.begin(Position(0, 2), training=True)
        subject.train([2, 3], learner)
    expect_close(new.variables.read(new.variables.shapes()), wanted, "resumed")
    expect(new.metrics(final=True) == metrics, "the metrics go on")
    expect_close(one.values(one.learned), {name: wanted[name] for name in one.learned}, "resumed on one rank", 1e-5)
    expect_close(one.learner.metrics(final=True), metrics, "the metrics go on, on one rank", 1e-5)


@check
def shard_optimizers_update_as_the_learner_does(two, one):
    servers, gradients, wanted = Servers(one), [], []
    for step in range(3):
        one.backward(step)
        gradients.append([np.array(flat) for flat in one.flat.gradients()[0]])
        weights, answers = servers.apply(gradients[-1])
        wanted.append((answers, [np.array(answer) for answer in answers]))
        one.variables.write(weights)
    for answers, then in wanted:
        expect_close(answers, then, "later updates leave an answer")
    state, settings = servers.state(only_settings=False), servers.state(only_settings=True)
    expect(set() < settings.keys() < state.keys(), "settings are a part of the state")
    expect(all(shard.scalars_for_groups() == {} for shard in servers.shards), "no scalars without a loss scale")
    one.variables.write(state)
    one.train([3])
    served = one.values(one.learned)
    one.reset()
    one.train(range(3))
    expect_close(weights, one.values(one.learned), "the servers' weights", 1e-6)
    one.train([3])
    expect_close(served, one.values(one.learned), "a step from the servers' state", 1e-6)


@check
def the_predictor_runs_the_exported_model(two, one):
    two.train([1])
    loss, share, out = two.validate([3])["val_loss"], one.share(3), two.folder / "out"
    two.learner.finalize()
    if two.group.chief:
        out.mkdir()
        loop, task = SimpleNamespace(history=[{}]), SimpleNamespace(out=out, kept_at=None)
        context = SimpleNamespace(task=task, spec=two.spec, learner=two.learner, loop=loop)
        context.group, context.is_sharded = two.group, False
        outputs.write_trained(context)
    two.group.barrier()
    predictor = two.framework.make_predictor(out, outputs.read_card(out), share)
    (target,) = predictor.targets
    expect((target["field"], target["classes"]) == ("y", None), "its target")
    values = predictor.predict({"x": share.arrays["x"]})[tuple(target["output"])]
    expect(math.isclose(np.square(values - share.arrays["y"]).mean(), loss, rel_tol=1e-5), "its error is val_loss")


def main(name, dataset, folder):
    framework, folder = load_framework(name), Path(folder)
    keys = {"data": dataset, "model": f"{MODELS}:in_{name}", "inputs": "x", "targets": "y", "batch_size": 8}
    spec, world = TrainSpec.model_validate(keys | KEYS[name]), framework.world()
    subjects = [Subject(framework, spec, group, folder) for group in (world, world.split(world.rank))]
    found = {}
    for title, function in CHECKS.items():
        problems.clear()
        for subject in subjects:
            subject.reset()
        function(*subjects)
        found[title] = [f"rank {rank}: {text}" for rank, own in enumerate(world.all_gather(problems)) for text in own]
    if world.leads:
        (folder / "problems.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
