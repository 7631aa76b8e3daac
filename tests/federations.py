"""A small federation, driven without a grid, that keeps all that its clients held."""

from dataclasses import dataclass
from pathlib import Path

from fedwitness.client.site import Site
from fedwitness.data import Dataset, load_dataset, partition
from fedwitness.models import build_model
from fedwitness.research.attacks.removal.leaker import Leaker
from fedwitness.server.opening import open_run
from fedwitness.server.rules.mean import Mean
from fedwitness.server.training_round import TrainingRound


@dataclass
class Held:
    run: Path
    sites: list[Site]
    sent: dict  # by (client, round)
    trained: dict
    globals: list

    def leaker(self, index=0):
        site = self.sites[index]
        return Leaker(site.model, site.data.x_train, site.data.y_train, site.training)

    def last(self, index=0):
        return self.sent[f"client-{index}", len(self.globals) - 1]


def federate(settings, folder, model=None, first_site=Site):
    data = load_dataset(settings.data)
    own = model is not None
    model = model or build_model(settings.model, data.input_shape, data.classes, settings.seed)
    sites = []
    for index, rows in enumerate(partition(data, settings.data, settings.clients.count, settings.seed)):
        share = Dataset(data.x_train[rows], data.y_train[rows], data.x_test, data.y_test, rows * 0)
        sites.append((Site if index else first_site)(f"client-{index}", model, share, settings.training))
    issuer = open_run(folder, settings, model, data.input_shape, data.classes, built_from_settings=not own)
    held = Held(folder, sites, {}, {}, [issuer.reference])
    with issuer.run:
        for number in range(1, settings.rounds + 1):
            round = TrainingRound(issuer, number, Mean())
            for site in sites:
                held.sent[site.name, number] = copy = round.copy_for(site.name)
                held.trained[site.name, number] = trained = site.train(copy, number)
                round.accept(site.name, trained, len(site.data.y_train))
            held.globals.append(round.finish(lambda _: None))
    return held
