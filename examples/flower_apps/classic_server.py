"""A ServerApp on Flower's classic API. The two lines marked `added` adopt fedwitness."""

from flwr.app import Context
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg, Strategy
from flwr.serverapp import ServerApp
from task import Net

from fedwitness import ClassicWitnessStrategy  # added


def server_fn(context: Context) -> ServerAppComponents:
    config = context.run_config
    strategy: Strategy = FedAvg()
    strategy = ClassicWitnessStrategy(strategy, Net(), (1, 28, 28), f"{config['out']}/run")  # added
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=int(config["rounds"])))


app = ServerApp(server_fn=server_fn)
