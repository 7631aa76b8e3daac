"""An ordinary NumPyClient. Adopting fedwitness changes nothing here."""

import task
import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar

Config = dict[str, Scalar]


class Segmenter(NumPyClient):
    def __init__(self, seed: int) -> None:
        self.model, self.seed = task.UNet(), seed

    def take(self, parameters: NDArrays) -> None:
        self.model.load_state_dict(
            dict(zip(self.model.state_dict(), map(torch.tensor, parameters), strict=True))
        )

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        self.take(parameters)
        images, masks = task.discs(128, 2 * self.seed)
        task.train(self.model, images, masks)
        return [tensor.numpy() for tensor in self.model.state_dict().values()], len(images), {}

    @torch.no_grad()
    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        self.take(parameters)
        images, masks = task.discs(32, 2 * self.seed + 1)
        overlap = float(task.dice((self.model.eval()(images) > 0).float(), masks))
        return 1 - overlap, len(images), {"dice": overlap}


def client_fn(context: Context) -> Client:
    return Segmenter(int(context.node_config["partition-id"])).to_client()


app = ClientApp(client_fn)
