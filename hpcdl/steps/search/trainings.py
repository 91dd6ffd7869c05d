"""The trials of a search over `train`, as a source for `steps.trials.executor`."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.spec.space import Point
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.job import StepFailed
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trial_store import Trial
from hpcdl.steps.trials.source import TrialTraining
from hpcdl.store.atomic import read_record
from hpcdl.store.json_files import METRICS_FILE, read_lines


class TrainingTrials:
    """Implements `trials.source.TrialSource`."""

    def __init__(self, study: Study, train_of: Callable[[Point], TrainSpec], env: Mapping[str, str]) -> None:
        self._study, self._train_of, self._env, self.waiting = study, train_of, env, study.waiting

    def begin(self, number: int, scratch: Path, slot: int, nodes: list[str]) -> TrialTraining | None:
        trial, spec = self._study.trial(number), self._study.spec
        try:
            train = self._train_of(trial.params)
        except HpcdlError as error:  # values between those that were checked before the run
            self._study.end(trial, "crashed", None, f"trial {number} cannot start: {error}")
            return None
        trial.slot, trial.nodes = slot, nodes
        (out := scratch / "out").mkdir()
        work, earlier = self._study.trial_store.work(trial)
        rungs = [rung for rung in spec.rungs if len(trial.curve) < rung < train.epochs]
        subject, kept_at = f"trial {number}", self._study.trial_store.out / "trials" / trial.name
        return TrialTraining(number, subject, train, self._env, out, kept_at, work, earlier, spec.metric, rungs)

    def passes(self, training: TrialTraining, curve: list[float | None]) -> bool:
        if self._study.passes(self._study.trial(training.number), curve):
            return True
        trial = self._measured(training)
        self._study.end(trial, "pruned", training.out, value=trial.curve[-1])
        return False

    def end(self, training: TrialTraining, failure: StepFailed | None) -> None:
        trial = self._measured(training)
        if failure:
            self._study.fail(trial, failure, training.out)
            return
        # Under early_stopping a trial's model is that of its best epoch, and so is its value.
        results = read_record(training.out / "results.json")
        value = results.get(training.metric) if results else trial.curve[-1]
        self._study.end(trial, "complete", training.out, value=value)

    def has_ended(self, number: int) -> bool:
        return number in self._study.trial_store.ended

    def discard(self, training: TrialTraining) -> None:
        """Removes an ended trial's checkpoints. Nothing resumes from them, and a thousand would fill a quota."""
        for folder in (training.work, training.out):
            shutil.rmtree(folder, ignore_errors=True)

    def report(self, running: Sequence[str]) -> None:
        self._study.report(len(running))

    def _measured(self, training: TrialTraining) -> Trial:
        trial = self._study.trial(training.number)
        history = read_lines(training.out / METRICS_FILE, strict=True, is_growing=True).values()
        trial.curve = max([line.get(training.metric) for line in history], trial.curve, key=len)
        trial.seconds = round(sum(line["seconds"] for line in history), 3)
        return trial
