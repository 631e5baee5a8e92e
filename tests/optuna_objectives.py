"""Objectives in the styles of Optuna's examples. They know nothing of feedline."""

import optuna
import torch
from torch import nn


def rows():
    x = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0] * x[:, 1] > 0).long()


def network(trial):
    layers, width = [], 6
    for index in range(trial.suggest_int("n_layers", 1, 3)):
        units = trial.suggest_int(f"n_units_{index}", 4, 32, log=True)
        dropout = trial.suggest_float(f"dropout_{index}", 0, 0.5, step=0.1)
        layers += [nn.Linear(width, units), nn.ReLU(), nn.Dropout(dropout)]
        width = units
    return nn.Sequential(*layers, nn.Linear(width, 2))


def fit(model, optimizer, train, held_out):
    x, y = rows()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model.train()(x[train]), y[train]).backward()
    optimizer.step()
    return (model.eval()(x[held_out]).argmax(1) == y[held_out]).float().mean().item()


def layers(trial):
    model = network(trial)
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 1, log=True))
    for epoch in range(4):
        accuracy = fit(model, optimizer, slice(80), slice(80, None))
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.exceptions.TrialPruned()
    return accuracy


def conditional(trial):
    model = nn.Linear(6, 2)
    if trial.suggest_categorical("optimizer", ["Adam", "SGD"]) == "Adam":
        optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("adam_lr", 0.01, 1))
    else:
        momentum = trial.suggest_float("momentum", 0, 0.99)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum)
    return fit(model, optimizer, slice(80), slice(80, None))


def folds(trial):
    rate, scores = trial.suggest_float("lr", 1e-3, 1, log=True), []
    for fold in range(3):
        model, held_out = nn.Linear(6, 2), torch.arange(120) % 3 == fold
        scores.append(fit(model, torch.optim.SGD(model.parameters(), rate), ~held_out, held_out))
        trial.report(sum(scores) / len(scores), step=fold)
        if trial.should_prune():
            raise optuna.TrialPruned(f"at fold {fold}")
    return sum(scores) / len(scores)


def attributes(trial):
    x = trial.suggest_float("x", -5, 5)
    trial.set_user_attr("double", 2 * trial.params["x"])
    trial.set_user_attr("note", f"<b>{trial.number}\x1b[31m")
    return -((x - 2) ** 2)


def curve(trial):
    """It needs no torch, and its second parameter depends on the first."""
    x = trial.suggest_float("x", -5, 5)
    y = trial.suggest_int("y", -5, 5) if trial.suggest_categorical("has_y", [True, False]) else 3
    for step in range(0, 40, 10):
        trial.report(x**2 + y**2 + 10 / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x**2 + y**2


def two_objectives(trial):
    model = network(trial)
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_float("lr", 1e-4, 1, log=True))
    accuracy = fit(model, optimizer, slice(80), slice(80, None))
    return sum(parameter.numel() for parameter in model.parameters()), accuracy
