import itertools
import random

import pytest

from hpcdl.cluster.placement import place
from hpcdl.cluster.topology import parse_topology, switch_paths
from hpcdl.errors import HpcdlError
from hpcdl.spec.site_files import load_site

NODES = ["n1", "n2", "n3", "n4"]
SLURM_FORM = "SwitchName=a Nodes=n1,n3\nSwitchName=b Nodes=n[2,4] # odd\nSwitchName=top Nodes=n[1-4] Switches=a,b\n"


def crossed(groups, paths):
    return sum(len({paths[node][: d + 1] for node in group for d in range(len(paths[node]))}) for group in groups)


def random_tree(rng, count):
    widths = [rng.randint(1, 5) for _ in range(rng.randint(1, 3))]
    paths = {f"n{number}": tuple(f"s{rng.randrange(width)}" for width in widths) for number in range(count)}
    return list(paths), paths | ({"n0": ()} if rng.random() < 0.2 else {})


def every_cut(nodes, groups):
    if groups == 1:
        yield [nodes]
        return
    for size in {len(nodes) // groups, -(-len(nodes) // groups)}:
        for others in itertools.combinations(nodes[1:], size - 1):
            for rest in every_cut([node for node in nodes[1:] if node not in others], groups - 1):
                yield [[nodes[0], *others], *rest]


def test_placement_is_even_and_never_worse_than_the_schedulers_order():
    rng = random.Random(1)
    for _ in range(200):
        nodes, paths = random_tree(rng, rng.randint(1, 150))
        count = rng.randint(1, min(len(nodes), rng.choice([6, 150])))
        groups = place(nodes, paths, count)
        sizes = sorted(map(len, groups), reverse=True)
        assert len(groups) == count
        assert sizes[0] - sizes[-1] <= 1
        assert sorted(itertools.chain(*groups)) == sorted(nodes)
        unplaced = iter(nodes)
        assert crossed(groups, paths) <= crossed([list(itertools.islice(unplaced, size)) for size in sizes], paths)


def test_placement_is_optimal_where_brute_force_can_tell():
    rng = random.Random(2)
    for _ in range(100):
        nodes, paths = random_tree(rng, rng.randint(2, 9))
        count = rng.randint(1, len(nodes))
        assert crossed(place(nodes, paths, count), paths) == min(crossed(c, paths) for c in every_cut(nodes, count))


def test_in_a_large_job_only_the_left_overs_of_racks_are_mixed():
    paths = {f"n{rack}-{slot}": (f"rack{rack}",) for rack in range(420) for slot in range(19 if rack < 210 else 29)}
    groups = place(list(paths), paths, 630)
    # Each rack gives one whole group of 16, and the 3 nodes left in a small rack join the 13 of a large one.
    assert sorted(crossed([group], paths) for group in groups) == [1] * 420 + [2] * 210


def test_a_flat_network_keeps_the_order():
    assert place(["c", "a", "b"], {}, 2) == [["c", "a"], ["b"]]
    with pytest.raises(HpcdlError, match="4 nodes cannot be cut into 5 groups"):
        place(NODES, {}, 5)


@pytest.mark.parametrize(
    "topology",
    [
        "{source: slurm}",
        "{file: topology.conf}",
        "{groups: {a: [n1, n3], b: 'n[2,4]'}}",
        """{command: 'while read n; do echo $n top s$((${n#n} % 2)); done'}""",
    ],
)
def test_sources(site_from, fake, tmp_path, topology):
    (tmp_path / "topology.conf").write_text(SLURM_FORM)
    fake("scontrol", f"cat {tmp_path}/topology.conf")
    paths = switch_paths(site_from(f"topology: {topology}"), NODES)
    assert place(NODES, paths, 2) == [["n1", "n3"], ["n2", "n4"]]
    assert paths["n1"][:-1] == (() if "groups" in topology else ("top",))


@pytest.mark.parametrize(
    ("site", "together", "apart"),
    [
        ("summit", ["h41n04", "h41n18"], "h42n04"),
        ("frontier", ["frontier00129", "frontier00256"], "frontier00257"),
        ("polaris", ["x3001c0s7b1n0.hsn.cm.polaris.alcf.anl.gov", "x3004c0s1b0n0"], "x3005c0s1b0n0"),
        ("polaris", ["x3101c0s7b1n0", "x3104c0s1b0n0"], "x3001c0s1b0n0"),
        ("aurora", ["x4109c0s0b0n0", "x4109c7s3b0n0"], "x4110c0s0b0n0"),
    ],
)
def test_host_names_of_shipped_sites(site, together, apart):
    first, second, third = switch_paths(load_site(site, placeholders=True), [*together, apart]).values()
    assert first == second != third


@pytest.mark.parametrize(
    "topology", ["{file: none}", "{command: exit 1}", "{command: echo n1}", "{command: sleep 60}", "{pattern: (x)}"]
)
def test_a_source_that_fails_gives_a_warning_and_a_flat_network(site_from, caplog, topology):
    site = site_from(f"topology: {topology}\ncommand_timeout: 0.3s")
    assert switch_paths(site, NODES) == dict.fromkeys(NODES, ())
    assert "topology" in caplog.text


def test_slurms_newer_topologies_are_read(site_from, tmp_path):
    shown = "BlockName=b1 BlockIndex=0 Nodes=n[1-2]\nAggregatedBlock=b1,b2 BlockIndex=2 Nodes=n[1-4] BlockSize=4"
    assert parse_topology(shown + "\nRingName=r Nodes=n5 RingSize=1") == {"n1": ("b1",), "n2": ("b1",), "n5": ("r",)}
    (tmp_path / "topology.yaml").write_text(
        "- {topology: blocks, block: {blocks: [{block: b1, nodes: 'n[1-2]'}]}}\n"
        "- topology: tree\n  cluster_default: true\n  tree:\n    switches:\n"
        "      - {switch: root, children: 's[1-2]'}\n      - {switch: s1, nodes: n1}\n      - {switch: s2, nodes: n2}\n"
    )
    paths = switch_paths(site_from("topology: {file: topology.yaml}"), ["n1", "n2"])
    assert paths == {"n1": ("root", "s1"), "n2": ("root", "s2")}
