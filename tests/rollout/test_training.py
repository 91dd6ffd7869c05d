"""Rollouts and masks on one and three real ranks, in both frameworks, against a hand-written loop."""

import numpy as np
import pytest

from hpcdl.train.task import EXIT_STOPPED
from tests.rollout.series import HERE, WHOLE, assert_as_by_hand, by_hand, first_weights, spec_for, trained_weights
from tests.train.launches import Launch, run_together

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("rollout")]

TORCH_CODE, SERIES = HERE / "torch_code.py", HERE / "series.py"
OWN_STEP = {"model": "OwnStep", "loss": None, "metrics": None}
GRADIENT = {"gradient": {"rollout": 3, "epochs": 1, "batch_size": 9, "rate": 1.0}}
ON_THREE = GRADIENT | {"growing": {"rollout": {1: 1, 2: 3}, "weights": "area", "accumulate": 2}}
WARM_UP = {"lr_scaling": {"base_batch": 8, "warmup_epochs": 2}}
ON_ONE = GRADIENT | {"whole": {"rollout": {1: 1, 2: 2}, "val_rollout": 3} | WARM_UP | WHOLE}
OWN_LOSS = {"torch": {"loss": f"{TORCH_CODE}:weighted_squares"}, "keras": {"args": {"loss": "squares"}}}
NOISY = {"rollout": {1: 1, 2: 2}, "shuffle": True, "augment": f"{SERIES}:jitter", "args": {"dropout": 0.3}} | WHOLE
REFUSED = {
    "torch": {
        "'next' has missing values, which squares would take for zeros": {"loss": f"{TORCH_CODE}:squares"},
        "metrics: 'next' has missing values": {"metrics": f"{TORCH_CODE}:squares"},
        "Give it the mask with 'weights: next_mask'": OWN_STEP,
        "rollout: OwnStep has a training_step": {"rollout": 2, **OWN_STEP},
        "output for 'full_next' is not one tensor": WHOLE
        | {"rollout": 2, "args": {"outputs": 2}, "loss": f"{TORCH_CODE}:squares", "metrics": None},
        "the model gives logits": {"rollout": 2, "loss": "binary_cross_entropy"},
        "7 steps are longer than the split 'val'": {"rollout": {1: 1, 9: 7}},
        "the target 'full_next' feeds no input": {"rollout": 2, "targets": "full_next"},
        "augment moved the values of 'next', but not its mask": {"augment": f"{SERIES}:flip_without_masks"},
    },
    "keras": {
        "the loss mean_squares gives the shape (3, 4) for a sample": {"args": {"loss": "mean_squares"}},
        "the metric mean_squares does not take a weight for each value": {"args": {"metric": "by point"}},
        "missing values, which 'plain' would take for zeros": {"args": {"metric": "unweighted"}},
        "missing values, which 'loss' would take for zeros": {"args": {"own_loss": True}},
    },
}


@pytest.fixture(scope="module", params=["torch", "keras"])
def trained(request, series, tmp_path_factory):
    """Launches with their specs, by ranks and name."""
    framework, folder, made = request.param, tmp_path_factory.mktemp("rollouts"), {}

    def add(ranks, name, keys, earlier=()):
        spec = spec_for(framework, series, **keys)
        made[ranks, name] = Launch.of(folder / str(len(made)), spec, earlier=earlier), spec
        return made[ranks, name][0]

    for ranks, cases in ((1, ON_ONE | REFUSED[framework]), (3, ON_THREE)):
        for name, keys in cases.items():
            add(ranks, name, keys)
    add(1, "own loss", {"weights": "area", "epochs": 1, **OWN_LOSS[framework]})
    short = add(1, "short", NOISY | {"epochs": 1})
    stopped = add(1, "stopped", NOISY, [short.work])
    stopped.stop()
    add(1, "resumed", NOISY, [stopped.work])
    add(1, "unbroken", NOISY)
    for ranks in (1, 3):
        made[ranks] = run_together(ranks, [made[key][0] for key in made if key != 1 and key[0] == ranks])
    return made | {"framework": framework}


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_loss_and_gradients_are_those_of_a_hand_written_loop(trained, ranks):
    launch, spec = trained[ranks, "gradient"]
    assert_as_by_hand(launch, spec, rate=1.0)
    for before, after, gradient in zip(first_weights(), trained_weights(launch), by_hand(spec)[1], strict=True):
        assert abs(gradient).max() > 1e-2
        np.testing.assert_allclose(before - after, gradient, rtol=0, atol=1e-5)


def test_a_rollout_grows_with_weights_and_masks_in_pieces(trained):
    launch, spec = trained[3, "growing"]
    assert_as_by_hand(launch, spec)
    assert [line["rollout"] for line in launch.history()] == [1, 3]


def test_warm_up_follows_epochs_that_get_shorter(trained):
    done = [samples / 13 for samples in (0, 4, 8, 12)] + [1 + samples / 11 for samples in (0, 4, 8)]
    assert_as_by_hand(*trained[1, "whole"], rates=(0.3 * (1 - 0.5 * epochs / 2) for epochs in done))


def test_the_users_own_loss_leaves_missing_values_out(trained):
    assert_as_by_hand(*trained[1, "own loss"], loss_by_sample=trained["framework"] == "torch")


def test_a_training_goes_on_bit_for_bit_across_a_change_of_length(trained):
    stopped, resumed, unbroken = (trained[1, name][0] for name in ("stopped", "resumed", "unbroken"))
    assert (stopped.outcome, resumed.outcome) == (EXIT_STOPPED, 0)
    assert "resuming after epoch 1," in trained[1] and "resuming after step 1 of epoch 2," in trained[1]
    assert resumed.history() == unbroken.history()
    assert all(map(np.array_equal, trained_weights(resumed), trained_weights(unbroken)))


def test_what_cannot_work_is_refused_by_name(trained):
    for message in REFUSED[trained["framework"]]:
        assert message in str(trained[1, message][0].outcome)
