"""An ordinary ServerApp on the classic API. The lines marked `added` adopt fedwitness."""

import task
from flwr.app import Context
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg, Strategy
from flwr.serverapp import ServerApp

from fedwitness import ClassicWitnessStrategy  # added


def server_fn(context: Context) -> ServerAppComponents:
    strategy: Strategy = FedAvg()
    strategy = ClassicWitnessStrategy(strategy, task.UNet(), example=task.discs(8, seed=999)[0])  # added
    return ServerAppComponents(strategy=strategy, config=ServerConfig(int(context.run_config["rounds"])))


app = ServerApp(server_fn=server_fn)
