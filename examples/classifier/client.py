"""An ordinary ClientApp. Adopting fedwitness changes nothing here."""

import task
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def received(message: Message) -> task.Net:
    model = task.Net()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return model


@app.train()
def train(message: Message, context: Context) -> Message:
    model, (data, _) = received(message), task.load(context)
    loss = task.train(model, data, float(context.run_config["lr"]))
    metrics = MetricRecord({"loss": loss, "num-examples": len(data)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    _, data = task.load(context)
    scores = {"accuracy": task.accuracy(received(message), *data.tensors), "num-examples": len(data)}
    return Message(RecordDict({"metrics": MetricRecord(scores)}), reply_to=message)
