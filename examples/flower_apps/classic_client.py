"""A NumPyClient on Flower's classic API. Adopting fedwitness changes nothing here."""

import task
import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Config, Metrics, NDArrays


class FashionClient(NumPyClient):
    def __init__(self, context: Context) -> None:
        self.site, self.model = context, task.Net()

    def load(self, parameters: NDArrays) -> None:
        names = self.model.state_dict()
        self.model.load_state_dict(dict(zip(names, map(torch.tensor, parameters), strict=True)))

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        self.load(parameters)
        examples = task.train(self.model, self.site)
        return [tensor.numpy() for tensor in self.model.state_dict().values()], examples, {}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Metrics]:
        self.load(parameters)
        loss, accuracy, examples = task.test(self.model, self.site)
        return loss, examples, {"accuracy": accuracy}


def client_fn(context: Context) -> Client:
    return FashionClient(context).to_client()


app = ClientApp(client_fn=client_fn)
