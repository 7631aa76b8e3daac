"""An ordinary ServerApp. The lines marked `added` adopt fedwitness."""

import task
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy

from fedwitness import WitnessStrategy  # added

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model = task.Net()
    strategy: Strategy = FedAvg()
    strategy = WitnessStrategy(strategy, model, input_shape=(1, 28, 28))  # added
    strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=int(context.run_config["rounds"]))
