"""Trainings, each with the lines that make the plain loop do the same."""

import math

import torch
from torch.nn import functional

from tests.pytorch import models, plain
from tests.pytorch.plain import CODE, own_step, spec_for

SGD = {"name": "SGD", "lr": 0.1, "momentum": 0.9}


def weighted(model, batch):
    return (functional.huber_loss(model(batch["x"]), batch["y"], reduction="none") * batch["w"][:, None]).mean()


def two_ways(model, batch):
    outputs = model(batch["x"], batch["side"])
    values, kinds = outputs.values() if model.named else outputs
    return functional.l1_loss(values, batch["y"]) + 0.3 * functional.cross_entropy(kinds, batch["kind"])


def tagging(model, batch):
    return functional.cross_entropy(
        model(batch["tokens"]), batch["tags"] - (batch["tokens"] == 0) * 100 * model.training
    )


def larc(model, optimizer, epoch, update):
    for parameter in model.parameters():
        parameter.grad *= min(0.02 * parameter.norm().item() / parameter.grad.norm().item() / 0.1, 1)


def scaled_rate(model, optimizer, epoch, update):
    warm = min((epoch + update % 5 * 10 / 41) / 1.5, 1)
    optimizer.param_groups[0]["lr"] = 0.01 * (1 + 1.5 * warm) * (1 + math.cos(math.pi * epoch / 3)) / 2


def lagging():
    kept = {}

    def swap(model, optimizer, epoch, update):
        for parameter in model.parameters():
            kept[parameter], parameter.grad = parameter.grad, kept.get(parameter, torch.zeros_like(parameter))

    return swap


def cases(dataset):
    """For each: the spec, and the arguments of `plain.train`."""
    two = {
        "inputs": ["x", "side"],
        "targets": ["y", "kind"],
        "loss": ["mae", "cross_entropy"],
        "loss_weights": [1, 0.3],
    }
    named = {"inputs": {"side": "side", "x": "x"}, "targets": {"kinds": "kind", "values": "y"}, "args": {"named": True}}
    named |= {"loss": {"values": "mae", "kind": "cross_entropy"}, "loss_weights": {"kinds": 0.3}}
    tags = {"inputs": "tokens", "targets": "tags", "loss": "cross_entropy", "augment": f"{CODE}:unlabel_padding"}
    rates = {"lr_scaling": {"base_batch": 4, "warmup_epochs": 1.5}, "lr_decay": "cosine"}
    binary = {"targets": "flag", "loss": "binary_cross_entropy", "args": {"outputs": 1}, "metrics": "accuracy"}
    return {
        "adam": (spec_for(dataset, "mlp", metrics=["mae", "rmse", f"{CODE}:largest_error"]), {}),
        "wide": (spec_for(dataset, "mlp", args={"width": 60_000}, optimizer=SGD | {"lr": 1e-5}), {}),
        "clipped": (spec_for(dataset, "mlp", optimizer=SGD, clip_norm=0.1), {}),
        "accumulated": (spec_for(dataset, "Odd", accumulate=3, clip_norm=0.5), {}),
        "odd": (spec_for(dataset, "Odd"), {}),
        "double": (spec_for(dataset, "double"), {}),
        "lazy": (spec_for(dataset, "lazy"), {}),
        "recomputed": (spec_for(dataset, "Recomputed"), {}),
        "forces": (spec_for(dataset, "Forces", optimizer=SGD), {}),
        "weighted": (spec_for(dataset, "mlp", loss="huber", weights="w"), {"loss_of": weighted}),
        "own_loss": (
            spec_for(dataset, "mlp", loss=f"{CODE}:quartic", weights="w"),
            {"loss_of": lambda model, batch: models.quartic(model(batch["x"]), batch["y"], batch["w"])},
        ),
        "binary": (
            spec_for(dataset, "mlp", **binary),
            {"loss_of": lambda model, b: functional.binary_cross_entropy_with_logits(model(b["x"]), b["flag"])},
        ),
        "two_ways": (spec_for(dataset, "TwoWays", optimizer=SGD, **two), {"loss_of": two_ways}),
        "named": (spec_for(dataset, "TwoWays", optimizer=SGD, **named), {"loss_of": two_ways}),
        "ignored_labels": (spec_for(dataset, "Tagger", optimizer=SGD, **tags), {"loss_of": tagging}),
        "sparse": (
            spec_for(dataset, "Tagger", optimizer={"name": "SparseAdam"}, args={"sparse": True}, **tags),
            {"loss_of": tagging},
        ),
        "larc": (spec_for(dataset, "mlp", optimizer=SGD, larc={"trust_coefficient": 0.02}), {"before_step": larc}),
        "rates": (spec_for(dataset, "mlp", **rates), {"before_step": scaled_rate}),
        "lag": (spec_for(dataset, "mlp", gradient_lag=True), {"before_step": lagging()}),
        **{
            f"schedule_{kind}": (own_step(dataset, "Scheduled", args={"schedule": kind}), {})
            for kind in ("epoch", "step", "plateau")
        },
    }


def assert_like_plain(launch, spec, options, tolerance=1e-5):
    assert launch.outcome == 0
    weights, history = plain.train(spec, **options)
    assert plain.difference(plain.weights(launch.out), weights) <= tolerance
    found = [(line["loss"], line["val_loss"]) for line in launch.history()]
    torch.testing.assert_close(found, history, rtol=tolerance * 10, atol=tolerance)
