"""A ServerApp on Flower's Message API. The two lines marked `added` adopt fedwitness."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from task import Net

from fedwitness import WitnessStrategy  # added

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model, config = Net(), context.run_config
    strategy: Strategy = FedAvg()
    strategy = WitnessStrategy(strategy, model, (1, 28, 28), f"{config['out']}/run")  # added
    strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=int(config["rounds"]))
