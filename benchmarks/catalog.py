"""Every benchmark, in the order of the table."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    command: str
    """What follows `python -m`."""
    deadline_minutes: float


BENCHMARKS = {
    "startup": Benchmark("benchmarks.startup", 5),
    "staged_software": Benchmark("benchmarks.staged_software", 10),
    "items": Benchmark("benchmarks.items", 20),
    "convert_speed": Benchmark("benchmarks.convert speed", 20),
    "convert_compressed": Benchmark("benchmarks.convert compressed --repeats 3", 20),
    "convert_memory": Benchmark("benchmarks.convert memory", 30),
    "convert_chunks": Benchmark("benchmarks.convert chunks", 15),
    "convert_csv": Benchmark("benchmarks.convert csv", 15),
    "loader": Benchmark("benchmarks.loader", 15),
    "graphs": Benchmark("benchmarks.graphs", 10),
    "windows": Benchmark("benchmarks.windows", 10),
    "step_time": Benchmark("benchmarks.step_time", 45),
    "torch_step": Benchmark("benchmarks.torch_step", 20),
    "predict": Benchmark("benchmarks.predict", 10),
    "shard_memory": Benchmark("benchmarks.shard_memory", 15),
    "script": Benchmark("benchmarks.script", 20),
    "convergence": Benchmark("benchmarks.strategies.convergence", 90),
    "momentum": Benchmark("benchmarks.strategies.momentum", 10),
    "straggler": Benchmark("benchmarks.strategies.straggler", 15),
    "switches": Benchmark("benchmarks.strategies.switches", 30),
    "sizing": Benchmark("benchmarks.sizing", 30),
    "exchange": Benchmark("benchmarks.strategies.exchange", 10),
    "scale_jobs": Benchmark("benchmarks.scale.jobs", 60),
    "scale_supervisor": Benchmark("benchmarks.scale.supervisor", 15),
    "scale_coordinator": Benchmark("benchmarks.scale.coordinator", 10),
    "chaos_local": Benchmark("benchmarks.recovery.chaos sync hybrid", 150),
    "chaos_slurm": Benchmark("benchmarks.recovery.chaos slurm shrinking hybrid_on_slurm", 120),
    "useful_time": Benchmark("benchmarks.recovery.useful_time", 40),
    "checkpoint_stall": Benchmark("benchmarks.recovery.checkpoint_stall", 20),
    "pipeline_vgg16": Benchmark("benchmarks.pipeline.speed vgg16", 30),
    "pipeline_resnet110": Benchmark("benchmarks.pipeline.speed resnet110 --batch 576 --steps 5", 30),
    "pipeline_deep": Benchmark("benchmarks.pipeline.deep", 60),
    "pipeline_memory": Benchmark("benchmarks.pipeline.memory", 30),
    "search_halving": Benchmark("benchmarks.search halving", 60),
    "search_busy": Benchmark("benchmarks.search busy", 20),
}
