"""A repeat: the state and cost of each round, and its results against the round."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from hpcdl.engine.round_status import RepeatView
from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.cost import rounded_hours
from hpcdl.report.history import JobHistory
from hpcdl.report.markup import badge, note, table, tag
from hpcdl.report.wording import shortened

_MOST_CHARTS_PER_STEP = 8


def rounds(repeat: RepeatView, jobs: list[JobHistory]) -> Iterator[Element]:
    charts = [
        chart(shortened(f"{step}: {key}", 60), [ChartSeries("", list(series.items()))], "round")
        for step, keys in repeat.results.items()
        for key, series in list(keys.items())[:_MOST_CHARTS_PER_STEP]
    ]
    if charts:
        yield tag("div.figures", charts)
    if len(charts) < sum(map(len, repeat.results.values())):
        yield note(f"The first {_MOST_CHARTS_PER_STEP} results of each step. hpcdl status --json has more.")
    hours = defaultdict[str, float](float)
    for job in jobs:
        hours[job.step] += job.node_hours()
    rows = [
        [
            str(number),
            *(badge(repeat.run.steps[name].state) for name in repeat.steps(number)),
            rounded_hours(sum(hours[name] for name in repeat.steps(number))),
        ]
        for number in range(1, repeat.round + 1)
    ]
    yield table(["round", *repeat.plan.steps, "node-hours"], rows)
