"""A ClientApp on Flower's Message API. Adopting fedwitness changes nothing here."""

import task
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


def received_model(message: Message) -> task.Net:
    model = task.Net()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return model


@app.train()
def train(message: Message, context: Context) -> Message:
    model = received_model(message)
    metrics = MetricRecord({"num-examples": task.train(model, context)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    loss, accuracy, examples = task.test(received_model(message), context)
    metrics = MetricRecord({"loss": loss, "accuracy": accuracy, "num-examples": examples})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
