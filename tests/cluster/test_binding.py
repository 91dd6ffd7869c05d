import pytest

from hpcdl.cluster import binding
from hpcdl.cluster.binding import launcher_rank, rank_cores, visible_gpus
from hpcdl.job.binding import Binding

CUDA = "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def hardware(tmp_path, monkeypatch):
    """CPUs n and n + 4 below 8 are the threads of one core."""
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(binding, "_CPU_FOLDER", str(tmp_path))
    monkeypatch.setattr(binding, "_AMD_FOLDER", str(tmp_path / "amd"))


def test_the_innermost_launcher_gives_the_rank():
    assert launcher_rank({}) is None
    assert launcher_rank({"SLURM_PROCID": "0", "PMI_RANK": "3"}) == 3
    assert launcher_rank({"SLURM_PROCID": "2", "PMI_RANK": "0", binding.RANK_VARIABLE: "SLURM_PROCID"}) == 2


def test_ranks_get_whole_cores_before_second_threads():
    assert [rank_cores(range(8), rank, 2, None) for rank in (0, 1)] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert [rank_cores(range(8), rank, 2, 2) for rank in (0, 1)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize("allowed", [range(8), range(10, 17), [20]])
@pytest.mark.parametrize("ranks", [1, 3, 6, 9])
@pytest.mark.parametrize("want", [None, 1, 64])
def test_ranks_share_a_cpu_only_when_there_are_too_few(allowed, ranks, want):
    shares = [rank_cores(allowed, rank, ranks, want) for rank in range(ranks)]
    cpus = [cpu for share in shares for cpu in share]
    assert all(1 <= len(share) <= (want or 64) for share in shares)
    assert set(cpus) <= set(allowed)
    assert len(set(cpus)) == min(len(cpus), len(allowed))
    assert len(cpus) <= max(len(allowed), ranks)


def test_each_rank_gets_its_own_gpu_of_those_that_it_sees():
    def shares(visible, ranks, each, order=None):
        return [Binding(r, ranks, 1, each, order).apply({CUDA: visible})[CUDA] for r in range(ranks)]

    assert shares("4,5,6,7", 4, 1) == ["4", "5", "6", "7"]
    assert shares("4,5,6,7", 2, 2) == ["4,5", "6,7"]
    assert shares("2", 4, 1) == ["2"] * 4
    assert shares("0,1", 4, 1) == ["0", "1", "0", "1"]
    assert shares("0,1,2,3", 4, 1, [3, 2, 1, 0]) == ["3", "2", "1", "0"]
    assert shares("0,1,2,3", 2, 1, [3, 2, 1, 0]) == ["3", "1"]
    assert visible_gpus({CUDA: ""}) == visible_gpus({CUDA: "-1"}) == []
    assert Binding(1, 2, 1, 1).apply({"ZE_AFFINITY_MASK": "0.0,0.1"})["ZE_AFFINITY_MASK"] == "0.1"


def test_on_amd_other_variables_count_within_the_ranks_own_gpus(tmp_path):
    for node, units in enumerate([0, 440, 440]):
        (tmp_path / f"amd/{node}").mkdir(parents=True)
        (tmp_path / f"amd/{node}/properties").write_text(f"cpu_cores_count 0\nsimd_count {units}\n")
    assert visible_gpus({}) == ["0", "1"]
    both = {CUDA: "0,1", "ROCR_VISIBLE_DEVICES": "0,1"}
    assert Binding(1, 2, 1, 1).apply(both).items() >= {"ROCR_VISIBLE_DEVICES": "1", CUDA: "0"}.items()


def test_under_local_rank_the_index_of_a_ranks_gpu_is_its_local_rank():
    node, order = {CUDA: "0,1,2,3"}, [3, 2, 1, 0]
    for rank in range(4):
        seen = Binding(rank, 4, 1, 1, order).apply(node, range(4))[CUDA].split(",")
        assert seen[rank] == Binding(rank, 4, 1, 1, order).apply(node)[CUDA]
    assert Binding(3, 4, 1, 1).apply(node, range(2, 4))[CUDA] == "2,3", "a second launch on the node"
    assert Binding(0, 4, 1, 1).apply({CUDA: "0,1"}, range(4))[CUDA] == "0,1", "CUDA refuses a list that repeats one"


@pytest.mark.parametrize(
    ("gpus", "of_step", "visible", "need"),
    [(None, None, "0,1,2", "present"), (0, None, "", None), (None, 2, "0,1", "required"), (1, 0, "", None)],
)
def test_a_process_sees_no_more_gpus_than_were_asked_for(gpus, of_step, visible, need):
    environ = Binding(gpus=gpus, step_gpus=of_step).apply({CUDA: "0,1,2", "HPCDL_GPUS": "of an outer job"})
    assert (environ[CUDA], environ.get("HPCDL_GPUS")) == (visible, need)


def test_devices_that_cannot_be_opened_are_not_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(binding, "_DEVICE_FOLDER", str(tmp_path))
    for name in ("nvidia0", "nvidiactl"):
        (tmp_path / name).touch()
    (tmp_path / "nvidia1").symlink_to("closed")
    assert visible_gpus({}) == ["0"]
