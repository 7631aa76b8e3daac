"""The simulated sites, each with its share of one data set."""

from collections.abc import Sequence

import torch
from flwr.app import Context
from flwr.common.constant import PARTITION_ID_KEY
from torch import nn

from fedwitness.client.site import Site
from fedwitness.data import Dataset, partition
from fedwitness.models import build_model
from fedwitness.settings import Settings
from fedwitness.tensors import pick_device


def client_name(index: int) -> str:
    return f"client-{index}"


class SimulatedSites:
    """Gives each node its Site. A copy goes to every Ray worker, so it holds only what clients may see."""

    def __init__(self, settings: Settings, dataset: Dataset, members: Sequence[int], device: str) -> None:
        self.members, self.device, self.seed = list(members), device, settings.seed
        self.model_settings, self.training = settings.model, settings.training
        self.input_shape, self.classes = dataset.input_shape, dataset.classes
        shares = partition(dataset, settings.data, settings.clients.count, settings.seed)
        # NumPy arrays, which Ray maps from shared memory where it would copy tensors into each worker.
        self.shares = [share.numpy() for share in shares]
        self.train = [tensor.numpy() for tensor in (dataset.x_train, dataset.y_train, dataset.domain_train)]
        self.test = [tensor.numpy() for tensor in (dataset.x_test, dataset.y_test)]
        self._model: nn.Module | None = None

    def __call__(self, context: Context) -> Site:
        index = self.members[int(context.node_config[PARTITION_ID_KEY])]
        if self._model is None:
            self._model = self.new_model()
        device = pick_device(self.device)
        return Site(client_name(index), self._model, self.data_of(index), self.training, device, self.seed)

    def new_model(self) -> nn.Module:
        # Weights come with each message, so workers need not have the file of starting weights.
        settings = self.model_settings.model_copy(update={"weights": None})
        return build_model(settings, self.input_shape, self.classes, self.seed)

    def data_of(self, index: int) -> Dataset:
        """The client's partition, and an even share of the test split."""
        x, y, domain = (torch.from_numpy(array[self.shares[index]]) for array in self.train)
        x_test, y_test = (torch.from_numpy(array[index :: len(self.shares)].copy()) for array in self.test)
        return Dataset(x, y, x_test, y_test, domain)
