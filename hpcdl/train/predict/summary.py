"""A prediction's results in words, for the log and for `status`."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hpcdl.train.predict.lead_scores import FORECASTS

log = logging.getLogger(__name__)

_TARGETS_IN_STATUS = 3


def log_results(results: Mapping[str, Any]) -> str:
    """Logs the results, and returns their line for `status`."""
    for warning in results.get("warnings", []):
        log.warning("%s", warning)
    summary, weights = f"{results['samples']:,} samples predicted", results.get("weights", {})
    errors = {name: each for name, each in results["errors"].items() if each}
    log.info("predicted %s samples: %s", f"{results['samples']:,}", errors or "no targets to compare")
    for name, label in weights.items():
        log.info("the scores of %s are weighted by %s; unweighted: %s", name, label, results["errors_unweighted"][name])
    for name, leads in results.get("leads", {}).items():
        if any(leads["starts"]):
            log.info("%s%s", "weighted " * (name in weights), "\n".join(_lead_table(name, leads)))
            summary += f"; {'weighted ' * (name in weights)}{_lead_summary(name, leads)}"
    # An error over several splits would pass off the training's samples as a test.
    if "leads" not in results and len(results["splits"]) == 1:
        for name, each in list(errors.items())[:_TARGETS_IN_STATUS]:
            label, error = ("RMSE", each["rmse"]) if "rmse" in each else ("accuracy", each["accuracy"])
            if error is not None:
                summary += f"; {'weighted ' * (name in weights)}{label} of {name} {error:.4g}"
    return summary


def _lead_table(name: str, leads: Mapping[str, Any]) -> Iterator[str]:
    yield f"RMSE of {name}{' in ' * bool(leads['units'])}{leads['units']}"
    yield "lead       model persistence climatology  starts"
    for at, starts in enumerate(leads["starts"]):
        errors = ("-" if leads[key][at] is None else f"{leads[key][at]:.4g}" for key in FORECASTS)
        yield f"{at + 1:4}{''.join(f'{each:>12}' for each in errors)}{starts:8}"


def _lead_summary(name: str, leads: Mapping[str, Any]) -> str:
    """The RMSE and the baselines at the first and the last lead that has a truth."""
    scored, parts = np.flatnonzero(leads["starts"]).tolist(), []
    for at in sorted({scored[0], scored[-1]}):
        model, *others = ("none" if leads[key][at] is None else f"{leads[key][at]:.3g}" for key in FORECASTS)
        baselines = ", ".join(f"{key} {error}" for key, error in zip(FORECASTS[1:], others, strict=True))
        parts.append(f"{model} {leads['units']}".strip() + f" at lead {at + 1} ({baselines})")
    return f"RMSE of {name} {', '.join(parts)}"
