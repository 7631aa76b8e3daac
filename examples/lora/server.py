"""A ServerApp that averages LoRA adapters. The lines marked `added` adopt fedwitness."""

import task
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from peft import get_peft_model_state_dict

from fedwitness import WitnessStrategy  # added

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model, config = task.make_model(context), context.run_config
    strategy: Strategy = FedAvg(fraction_evaluate=0)
    example = {"input_ids": task.tokens_of(task.topics["class"], context)}  # added: any public text
    strategy = WitnessStrategy(strategy, model, example=example)  # added
    strategy.start(grid, ArrayRecord(get_peft_model_state_dict(model)), num_rounds=int(config["rounds"]))
