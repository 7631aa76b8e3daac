"""The simulated sites, each with its share of one data set."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from flwr.app import Context
from torch import nn

from fedwitness.client.private_site import PrivateSite
from fedwitness.client.site import Site
from fedwitness.data import Dataset, partition
from fedwitness.errors import InputError
from fedwitness.evidence.model_code import model_code
from fedwitness.evidence.paths import MODEL_CODE
from fedwitness.files import write_files
from fedwitness.models import build_model
from fedwitness.settings import Settings
from fedwitness.settings.task import DataSettings
from fedwitness.simulation.accounts import accounts_of
from fedwitness.simulation.backdoor import BackdoorSite
from fedwitness.simulation.nodes import client_name
from fedwitness.tensors import pick_device


def data_settings(settings: Settings) -> DataSettings:
    """Give the [data] table, or raise InputError if there is none."""
    if settings.data is None:
        raise InputError("A simulation needs a [data] table, with a name, a path or domains.")
    return settings.data


class SimulatedSites:
    """Gives each node its Site. A copy goes to every Ray worker, so it holds only what clients may see."""

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        members: Sequence[int],
        device: str,
        run: Path | None = None,
    ) -> None:
        self.accounts = accounts_of(settings, run) if run else {}
        self.members, self.device, self.seed = list(members), device, settings.seed
        self.model_settings, self.training, self.attack = settings.model, settings.training, settings.attack
        self.input_shape, self.classes = dataset.input_shape, dataset.classes
        shares = partition(dataset, data_settings(settings), settings.clients.count, settings.seed)
        # NumPy arrays, which Ray maps from shared memory where it would copy tensors into each worker.
        self.shares = [share.numpy() for share in shares]
        self.train = [tensor.numpy() for tensor in (dataset.x_train, dataset.y_train, dataset.domain_train)]
        self.test = [tensor.numpy() for tensor in (dataset.x_test, dataset.y_test)]
        self.code = {
            name.removeprefix(f"{MODEL_CODE}/"): source for name, source in model_code(settings.model).items()
        }
        self._model: nn.Module | None = None

    def __call__(self, context: Context) -> Site:
        index = self.members[int(context.node_config["partition-id"])]
        if self._model is None:
            self._model = self.new_model()
        device = pick_device(self.device)
        usual = client_name(index), self._model, self.data_of(index), self.training, device, self.seed
        if self.attack and index in self.attack.attackers:
            return BackdoorSite(*usual, attack=self.attack, index=index)
        return PrivateSite(*usual, account=self.accounts[index]) if self.accounts else Site(*usual)

    def new_model(self) -> nn.Module:
        # Weights come with each message, so workers need not have the file of starting weights.
        settings = self.model_settings.model_copy(update={"weights": None})
        with tempfile.TemporaryDirectory() as scratch:
            if not all(_holds(settings.folder / name, source) for name, source in self.code.items()):
                write_files(Path(scratch), self.code)  # on another machine of a cluster
                settings = settings.model_copy(update={"folder": Path(scratch)})
            return build_model(settings, self.input_shape, self.classes, self.seed)

    def data_of(self, index: int) -> Dataset:
        """The client's partition, and an even share of the test split."""
        x, y, domain = (torch.from_numpy(array[self.shares[index]]) for array in self.train)
        x_test, y_test = (torch.from_numpy(array[index :: len(self.shares)].copy()) for array in self.test)
        return Dataset(x, y, x_test, y_test, domain)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
