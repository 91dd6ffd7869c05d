"""Reports what a conversion reordered, converted, left out or warns of, in results.json and the step's message."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcdl.data.convert.inputs import Input
    from hpcdl.data.convert.survey import Survey
    from hpcdl.data.convert.timeline import Timeline

_MOST_KEPT, _MOST_SAID = 100, 3


def gather_findings(
    inputs: Sequence["Input"], surveys: Sequence["Survey"], timeline: "Timeline", at_gaps: int
) -> dict[str, Any]:
    """The entries of results.json for all findings. A finding that many files share is listed once."""
    files: dict[tuple[str, str], dict[str, None]] = {}
    kind: str
    for given, survey in zip(inputs, surveys, strict=True):
        for name, kind, text in survey["findings"]:
            files.setdefault((kind, text), {})[given.file_of(name)] = None
    found = {"reordered": [*timeline.reordered], "converted": [], "warnings": [*timeline.warnings]}
    for (kind, text), names in files.items():
        place = next(iter(names)) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
        found[kind].append(f"{place}: {text}" if kind == "warnings" else f"{text} in {place}")
    results: dict[str, Any] = {kind: list(dict.fromkeys(texts))[:_MOST_KEPT] for kind, texts in found.items() if texts}
    if at_gaps or timeline.repeated_rows:
        results["left_out"] = {"gap_samples": at_gaps, "overlap_rows": timeline.repeated_rows}
    return results | ({"gaps": timeline.gaps[:_MOST_KEPT]} if at_gaps else {})


def describe_changes(results: Mapping[str, Any]) -> list[str]:
    """Phrases for what makes the dataset differ from the files' plain arrays."""
    phrases = [f"{kind} {_some(results[kind], ', ')}" for kind in ("reordered", "converted") if kind in results]
    left_out = results.get("left_out", {})
    if count := left_out.get("gap_samples"):
        samples = f"{count:,} sample{'s' * (count > 1)}"
        phrases.append(f"left out {samples} that would span a gap in time, the first {results['gaps'][0]}")
    if count := left_out.get("overlap_rows"):
        phrases.append(f"left out {count:,} row{'s' * (count > 1)} where times overlap")
    return phrases


def describe_results(results: Mapping[str, Any]) -> str:
    samples = ", ".join(f"{count:,} {split}" for split, count in results["samples"].items())
    warnings = [f"warning: {_some(results['warnings'], '; warning: ')}"] if "warnings" in results else []
    if starts := sum(results.get("forecasts", {}).values()):
        samples += f", and {starts:,} at the end to forecast from"
    return "; ".join([samples, *describe_changes(results), *warnings])


def _some(texts: Sequence[str], separator: str) -> str:
    more = len(texts) - _MOST_SAID
    return separator.join(texts[:_MOST_SAID]) + (f" ({more} more in results.json)" if more > 0 else "")
