"""A ClientApp that receives and sends only the adapters. Adopting fedwitness changes nothing here."""

import task
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from peft import get_peft_model_state_dict, set_peft_model_state_dict

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model = task.make_model(context)
    set_peft_model_state_dict(model, message.content.array_records["arrays"].to_torch_state_dict())
    metrics = MetricRecord({"loss": task.train(model, context), "num-examples": task.BATCH * task.STEPS})
    content = RecordDict({"arrays": ArrayRecord(get_peft_model_state_dict(model)), "metrics": metrics})
    return Message(content, reply_to=message)
