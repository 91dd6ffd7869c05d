"""A `Framework` in NumPy, for tests of the trainer and the supervisor: a real one takes seconds to start.

A model's function returns a `Network`. Its `values` are replaced and never changed, so reading one needs no copy.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hpcdl.spec.train import TrainSpec
from hpcdl.train.flat import JoinedArrays, joined
from hpcdl.train.inputs import TrainingData, model_maker, samples_for_server
from hpcdl.train.learner import OPTIMIZER, WEIGHTS, Callbacks, Learner, Variables, Weight
from hpcdl.usercode import load_function

RATE, UPDATES, MEAN = f"{OPTIMIZER}rate", f"{OPTIMIZER}updates", f"{WEIGHTS}mean"
_ACTIVATIONS = {"tanh": (np.tanh, lambda y: 1 - y * y), "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0)}


@dataclass
class Sgd:
    rate: float
    momentum: float = 0.0
    slots = ("velocity",)

    def change(self, gradient, updates, velocity):
        """For a rate of 1, and then the new slots."""
        velocity = self.momentum * velocity + gradient
        return velocity, velocity


@dataclass
class Adam:
    rate: float
    slots = ("first", "second")

    def change(self, gradient, updates, first, second):
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        return first / (1 - 0.9**updates) / (np.sqrt(second / (1 - 0.999**updates)) + 1e-3), first, second


class Network:
    """Dense layers under a squared error.

    With `decay`, a moving mean of the inputs is taken from them. `noise` is added to them in training.
    """

    def __init__(self, sizes, optimizer, activation="tanh", decay=None, noise=0.0):
        self.optimizer, self.activation, self.decay, self.noise = optimizer, activation, decay, noise
        self.layers = [(f"{WEIGHTS}kernel{n}", f"{WEIGHTS}bias{n}") for n in range(len(sizes) - 1)]
        self.values = {}
        for (kernel, bias), shape in zip(self.layers, pairwise(sizes), strict=True):
            self.values[kernel] = np.random.normal(0, shape[0] ** -0.5, shape).astype("float32")
            self.values[bias] = np.zeros(shape[1], "float32")
        self.learned = list(self.values)
        self.values |= {slot: np.zeros_like(self.values[n]) for n in self.learned for slot in self.slots_of(n)}
        self.values |= {RATE: np.array(optimizer.rate, float), UPDATES: np.array(0)}
        self.values |= {MEAN: np.zeros(sizes[0], "float32")} if decay else {}
        self.stop_training = False

    def slots_of(self, name):
        return [f"{OPTIMIZER}{slot}/{name}" for slot in self.optimizer.slots]

    def write(self, values):
        for name, value in values.items():
            self.values[name] = np.array(value, self.values[name].dtype).reshape(self.values[name].shape)

    def activations(self, x):
        """The input of each layer, and last the output."""
        found = [x - self.values.get(MEAN, 0)]
        for number, (kernel, bias) in enumerate(self.layers, 1):
            linear = found[-1] @ self.values[kernel] + self.values[bias]
            found.append(linear if number == len(self.layers) else _ACTIVATIONS[self.activation][0](linear))
        return found

    def predict(self, x):
        return self.activations(x)[-1]

    def loss_and_gradients(self, x, y):
        """Both summed over the samples."""
        *inputs, output = self.activations(x)
        slope, gradients = 2 * (output - y) / y.shape[1], {}
        for (kernel, bias), given in zip(self.layers[::-1], inputs[::-1], strict=True):
            gradients |= {kernel: given.T @ slope, bias: slope.sum(axis=0)}
            slope = slope @ self.values[kernel].T * _ACTIVATIONS[self.activation][1](given)
        return float(np.square(output - y).sum() / y.shape[1]), gradients

    def update(self, gradients):
        values = self.values
        self.write({UPDATES: values[UPDATES] + 1})
        for name, gradient in gradients.items():
            slots = self.slots_of(name)
            change, *new = self.optimizer.change(gradient, int(values[UPDATES]), *(values[slot] for slot in slots))
            self.write({name: values[name] - float(values[RATE]) * change, **dict(zip(slots, new, strict=True))})


class _Variables(Variables):
    def __init__(self, model, group):
        self._model, self.group, self.finite = model, group, {*model.learned, MEAN}

    def shapes(self):
        return {name: value.shape for name, value in self._model.values.items()}

    def read(self, names):
        return {name: self._model.values[name] for name in names}

    def write(self, values):
        self._model.write(values)


class _Callbacks(Callbacks):
    """`callbacks` names a class. Its hooks take the model before Keras's arguments, and its attributes are JSON."""

    def __init__(self, reference, model, variables):
        super().__init__()
        self._reference, self._model, self._variables, self._group = reference, model, variables, variables.group
        self._load()

    def _load(self):
        self._own = load_function(self._reference)() if self._reference and self._group.chief else None
        self.hooks = self._group.broadcast({name for name in dir(self._own) if name.startswith("on_")})

    def become_chief(self, epochs, steps):
        self._load()

    def call(self, hook, *arguments):
        model, before = self._model, dict(self._model.values)
        model.stop_training = self.stop_training
        if self._own:
            getattr(self._own, hook)(model, *arguments)
        changed = [name for name, value in model.values.items() if value is not before[name]]
        changed, self.stop_training = self._group.broadcast((changed, model.stop_training))
        self._variables.broadcast(changed)
        return changed

    def snapshot(self, *, with_start=False):
        return self._own and dict(vars(self._own)), {}

    def restore(self, saved, arrays, source):
        if self._own:
            vars(self._own).update(saved)


class NumpyLearner(Learner):
    """Its metrics are the `loss`, and `seen`: the samples that it was worked out from."""

    def __init__(self, setup):
        spec, group = self._spec, self._group = setup.spec, setup.group
        self.data = TrainingData.open(spec, group)
        self._model = model = _build(spec, self.data.dataset.shapes)
        if spec.init:
            with np.load(f"{spec.init}/model.npz") as saved:
                model.write({name: saved[name] for name in saved if name.startswith(WEIGHTS)})
        self.variables = _Variables(model, group)
        self.callbacks = _Callbacks(spec.callbacks, model, self.variables)
        self.weights = [Weight(name, model.values[name].size, "float32") for name in model.learned]
        self.flop = 6.0 * sum(weight.size for weight in self.weights)
        self.weights += [Weight(MEAN, model.values[MEAN].size, "float32", model.decay)] if model.decay else []
        self.divisibility, self.device, self.warnings, self.choices = "item", "cpu", [], {}
        self._sums, self._prefix, self._gradients = np.zeros(2), "", {}

    def load(self, share):
        return share

    def begin(self, position, *, training):
        self._prefix = "" if training else "val_"
        if not position.step:
            self.set_metric_sums({})

    def backward(self, batch, position):
        model, group, x = self._model, self._group, batch.arrays[self._spec.inputs]
        rng = np.random.default_rng([self._spec.seed, group.job_rank, *position])
        loss, own = self._measure(x + rng.normal(0, model.noise, x.shape) if model.noise else x, batch)
        self._gradients = {name: (group.sum(value) / batch.total).astype("float32") for name, value in own.items()}
        if model.decay:
            mean = group.sum(x.sum(axis=0)) / batch.total
            model.write({MEAN: model.decay * model.values[MEAN] + (1 - model.decay) * mean})
        return loss / batch.total

    def step(self):
        self._model.update(self._gradients)

    def flat_weights(self, buffers):
        return JoinedArrays(self.variables, lambda: self._gradients, buffers)

    def evaluate(self, batch, position):
        self._measure(batch.arrays[self._spec.inputs], batch)

    def metrics(self, *, final):
        loss, seen = self.metric_sums()["all"].tolist()
        return {f"{self._prefix}loss": loss / seen if seen else math.nan, f"{self._prefix}seen": seen}

    def metric_sums(self):
        return {"all": self._group.sum(self._sums)}

    def set_metric_sums(self, sums):
        self._sums = sums.get("all", np.zeros(2))

    def learning_rate(self):
        return float(self._model.values[RATE])

    def state_dict(self):
        sums = self._group.gather(self._sums)
        return self._model.values | {"metrics": np.array(sums)} if self._group.leads else {}

    def load_state_dict(self, arrays, source):
        group = self._group
        self._model.write({name: array for name, array in arrays.items() if name != "metrics"})
        self.variables.broadcast(list(self._model.values))
        # Rank by rank if they are as many, or the sums would be rounded otherwise than in an unbroken run.
        sums = group.broadcast(arrays.get("metrics"))
        self._sums = sums[group.rank :: group.size].sum(axis=0)

    def export(self, out):
        np.savez(out / "model.npz", **self._model.values)
        return {"inputs": self._spec.inputs}

    def _measure(self, x, batch):
        loss, gradients = self._model.loss_and_gradients(x, batch.arrays[self._spec.targets])
        self._sums = self._sums + np.array([loss, len(x)])
        return loss, gradients


class NumpyShardOptimizer:
    """It keeps whole variables, of which only this server's pieces mean anything."""

    def __init__(self, spec):
        self._model, self._spans, self._places = _build(spec, samples_for_server(spec)[0].shapes), (), {}

    def take_on(self, spans):
        self._spans = spans
        for piece in (piece for span in spans for piece in span.pieces):
            self._places |= dict.fromkeys(self._model.slots_of(piece.name), (piece.start, piece.stop))
        self._places |= dict.fromkeys((RATE, UPDATES), (0, 1))

    def assign(self, values):
        self._model.write(self._whole(values))

    def apply(self, gradients, unused):
        self._model.update({name: value for name, value in self._whole(gradients).items() if name not in unused})
        return [joined([self._piece(p.name, p.start, p.stop) for p in span.pieces], span.dtype) for span in self._spans]

    def scalars_for_groups(self):
        return {}

    def state(self, *, only_settings):
        return {
            name: (start, self._model.values[name].shape, self._piece(name, start, stop))
            for name, (start, stop) in self._places.items()
            if name in (RATE, UPDATES) or not only_settings
        }

    def wanted(self, shapes):
        return {name: place for name, place in self._places.items() if name in shapes}

    def load_state(self, pieces):
        self._model.write({name: self._padded(name, self._places[name][0], piece) for name, piece in pieces.items()})

    def _piece(self, name, start, stop):
        return self._model.values[name].reshape(-1)[start:stop]

    def _padded(self, name, start, piece):
        whole = np.zeros_like(self._model.values[name])
        whole.reshape(-1)[start : start + piece.size] = piece.reshape(-1)
        return whole

    def _whole(self, flats):
        values = {}
        for span, flat in zip(self._spans, flats, strict=True):
            parts = np.split(flat, np.cumsum([piece.stop - piece.start for piece in span.pieces])[:-1])
            values |= {p.name: self._padded(p.name, p.start, part) for p, part in zip(span.pieces, parts, strict=True)}
        return values


class NumpyPredictor:
    def __init__(self, folder, card):
        self.device, self.warnings, self._inputs = "cpu", [], card["inputs"]
        spec = card["spec"]
        self.targets = [{"field": spec["targets"], "output": [], "classes": None, "weights": spec.get("weights")}]
        self._model = _build(TrainSpec.model_validate(card["spec"]), card["shapes"])
        with np.load(folder / "model.npz") as saved:
            self._model.write(saved)

    def predict(self, arrays):
        return {(): self._model.predict(arrays[self._inputs])}


def _build(spec, shapes):
    make = model_maker(spec, shapes)
    np.random.seed(spec.seed)
    return make()


def world(first_rank=0, job_size=None):
    from hpcdl.train.mpi_group import MpiGroup  # it starts MPI, which servers do without

    return MpiGroup.world(first_rank, job_size)


def make_learner(setup):
    return NumpyLearner(setup)


def make_shard_optimizer(spec, groups):
    return NumpyShardOptimizer(spec)


def make_predictor(folder, card, samples):
    return NumpyPredictor(folder, card)


def preload(device, task=None):
    return lambda: None


def check_device(group):
    group.sum(np.eye(2) @ np.eye(2))
    return "cpu", []
