import json

import pytest

import hpcdl

TRAIN = {"data": "$(steps.dataset.out)", "model": "model.py:build", "inputs": "x", "batch_size": 8}


@pytest.mark.parametrize(
    "scale, train, step, message",
    [
        ({"nodes": [2, 4]}, {}, {}, "scale.nodes: the counts must include 1"),
        ({"nodes": [1]}, {}, {}, "add a count above 1"),
        ({"nodes": 4}, {}, {}, "scale.nodes: expected a list"),
        ({"nodes": [1, "two"]}, {}, {}, "expected a whole number"),
        ({"up_to": 3}, {}, {}, "scale.up_to: 3 is less than the 4 nodes"),
        ({"max_batch_size": 4}, {}, {}, "less than train.batch_size (8)"),
        ({"hybrid": False}, {"strategy": "hybrid"}, {}, "hybrid has to be timed"),
        ({}, {"strategy": "easgd"}, {}, "scale.train.strategy: scale predicts sync and hybrid, not easgd"),
        ({}, {"strategy": "hybrid", "relays": 2}, {}, "scale.train.relays"),
        ({}, {"partitions": 2}, {}, "cannot predict a pipeline"),
        ({}, {"batch_size": {"1": 8, "3": 16}}, {}, "one batch_size for all epochs"),
        ({}, {"script": "train.py"}, {}, "cannot time the steps of a script"),
        ({}, {"inputs": "z"}, {}, "scale.train.inputs: the dataset has no field 'z'"),
        ({}, {"args": {"depth": 2}}, {}, "model.py:build takes no 'depth'"),
        ({}, {"init": "gone.keras"}, {}, "scale.train.init: there is no"),
        ({}, {}, {"resources": {"nodes": 8}}, "the job needs the largest of scale.nodes (4)"),
        ({}, {}, {"resources": {"min_nodes": 2}}, "a timing needs all its nodes"),
        ({}, {}, {"resources": {"ranks_per_node": 16}}, "a node has 16 ranks"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(project, scale, train, step, message):
    project.write("model.py", "def build(): ...")
    project.write("data.csv", "x\n1\n")
    steps = {
        "dataset": {"convert": {"files": "data.csv", "fields": {"x": {"source": "x"}}}},
        "size": {"scale": {"train": TRAIN | train, **scale}, **step},
    }
    with pytest.raises(hpcdl.HpcdlError) as error:
        hpcdl.run(project.workflow(json.dumps({"steps": steps})), dir=project.dir)
    assert message in str(error.value)
    assert not project.dir.exists()
