"""Writes what a search leaves once all its trials have ended."""

from collections.abc import Callable, Sequence
from typing import Any

from hpcdl.spec.space import describe_point
from hpcdl.steps.job import StepFailed
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trial_store import TRIALS_FILE, Trial
from hpcdl.store.atomic import point_link, write_record


def conclude(study: Study, more_of: Callable[[Trial], dict[str, Any]], warnings: Sequence[str] = ()) -> str:
    """Writes results.json and `best`, and returns the step's summary. `more_of` adds to the best trial's entry."""
    spec, out, best = study.spec, study.trial_store.out, study.best()
    states = ", ".join(f"{count} {state}" for state, count in study.states().items())
    if best is None:
        first = study.trial_store.ended[0]
        raise StepFailed(
            f"no trial gave a finite {spec.metric} ({states}; see {out / TRIALS_FILE})\n"
            f"with {describe_point(first.params)}, {first.message}",
            final=True,
        )
    if best.state != "complete":
        warnings = [*warnings, "no trial trained to its end, so the best is a pruned one"]
    results: dict[str, Any] = {
        "best": more_of(best) | {"trial": best.trial, "value": best.value, "params": best.params},
        "metric": spec.metric,
        "goal": spec.goal or "min",
        "space": {key: axis.dump() for key, axis in spec.space.items()},
        "rungs": spec.rungs,
        "trials": spec.count,
        "states": study.states(),
        "epochs": sum(trial.epochs for trial in study.trial_store.ended.values()),
    }
    point_link(out / "best", out / "trials" / best.name)
    write_record(out / "results.json", results | ({"warnings": list(warnings)} if warnings else {}))
    kept = f"; {study.kept} from before" if study.kept else ""
    summary = f"best {spec.metric} {best.value:.4g} with {describe_point(best.params)} ({states}{kept})"
    return "; warning: ".join([summary, *warnings])
