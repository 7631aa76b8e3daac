"""A first configuration file: the user's choices, with the settings most often changed shown beside them."""

from collections.abc import Mapping
from typing import Any

import tomlkit

from fedwitness.settings.schema import parse_settings

HEADER = """\
# A fedwitness run. Paths are relative to this file. A setting that is commented out shows its default.
# docs/reference/configuration.md lists every setting.

"""
NOTES = {
    "rounds": "of training",
    "seed": "fixes a simulation; never keys, noise or a deployment's starting weights",
    "device": '"auto", "cpu", "cuda" or "cuda:N"',
    "model.name": 'a built-in model; for your own, write factory = "module:function"',
    "model.factory": "takes no arguments, and returns a torch.nn.Module",
    "model.folder": "where the factory's module is",
    "data.name": "a known data set; for your own, write path",
    "data.path": "an .npz or .csv file, IDX files, or a folder for each class",
    "data.label": "the table's column to predict",
    "data.partition": 'how examples are shared out: "iid", "dirichlet" or "classes"',
    "data.alpha": 'for "dirichlet": the smaller, the more the clients differ',
    "clients.count": "how many take part",
    "clients.groups": "each trains a model of its own, and their vote is certified",
    "clients.evaluate": "clients also score their own copy of each new model",
    "training.epochs": "passes over a client's data in each round",
    "training.steps": "batches in each round, in place of epochs",
    "training.batch_size": "examples in each step",
    "training.lr": "the clients' learning rate",
    "training.momentum": "of the clients' SGD",
    "training.weight_decay": "the L2 penalty",
    "training.proximal_mu": "above 0 for FedProx",
    "watermark.enabled": "every copy that leaves carries its client's mark",
    "watermark.budget": "how much a mark may change the model's outputs",
    "aggregation.rule": '"rfa", "median", "trimmed-mean" and "krum" resist malicious clients',
    "aggregation.weights": 'what a client counts for: "examples" or "equal"',
    "aggregation.update_clip": "the largest norm of one client's update",
    "aggregation.model_clip": "the largest norm of the global model",
    "aggregation.noise": "added to each weight after clipping",
    "privacy.epsilon": "client-level differential privacy, over all rounds",
    "privacy.delta": "the chance that the guarantee fails",
    "simulation.backend": '"inline" runs the clients in one process, without Ray',
    "deployment.input_shape": "of one example: channels, height, width",
    "deployment.classes": 'their number, or their names: ["normal", "pneumonia"]',
    "deployment.round_timeout": "seconds to wait for a site's reply",
}
COLUMNS = """
# Each is a "number", a "date", a list of categories, or "ignore". "category" takes the values that recur.
# Categories and classes go to every site and into exports, so list no one's name or id.
[data.columns]
"""
SIMULATION_ONLY = ("data.partition", "data.alpha", "clients.count", "simulation.")
SETTING_WIDTH = 31  # the column at which the notes line up, past the usual settings


def as_tables(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Nest keys such as `training.lr` in the form that TOML is read into."""
    tables: dict[str, Any] = {}
    for dotted, value in choices.items():
        table, _, key = dotted.rpartition(".")
        (tables.setdefault(table, {}) if table else tables)[key] = value
    return tables


def starter_file(choices: Mapping[str, Any], deployed: bool, column_notes: Mapping[str, str]) -> str:
    """The text of a configuration with these choices, each a key of NOTES. Refuses any that do not fit."""
    in_effect = parse_settings(as_tables(choices)).model_dump()
    unused = SIMULATION_ONLY if deployed else ("deployment.",)
    lines: dict[str, str] = {}
    for dotted, note in NOTES.items():
        table, _, key = dotted.rpartition(".")
        if dotted in choices:
            setting = f"{key} = {tomlkit.item(choices[dotted]).as_string()}"
        else:
            default = ((in_effect[table] if table else in_effect) or {}).get(key)
            is_replaced = dotted == "training.epochs" and "training.steps" in choices
            if not isinstance(default, str | int | float) or dotted.startswith(unused) or is_replaced:
                continue
            setting = f"# {key} = {tomlkit.item(default).as_string()}"
        lines[table] = (
            lines.get(table, f"\n[{table}]\n" * bool(table)) + f"{setting:{SETTING_WIDTH}} # {note}\n"
        )
    if columns := choices.get("data.columns"):
        lines["data"] += COLUMNS
        for name, kind in columns.items():
            setting = f"{tomlkit.key(name).as_string()} = {tomlkit.item(kind).as_string()}"
            note = column_notes.get(name, "")
            lines["data"] += f"{setting:{SETTING_WIDTH}} # {note}\n" if note else f"{setting}\n"
    return HEADER + "".join(lines.values())
