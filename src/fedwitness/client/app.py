"""The ClientApp. It uses the record names of Flower's own strategies, so it works with any of them."""

import time
from collections.abc import Callable

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedwitness.client.site import Site
from fedwitness.client.voting import as_requested
from fedwitness.flower.records import from_record, to_record

__all__ = ["Site", "make_client_app"]


def instruct(site: Site, config: ConfigRecord) -> int:
    """Give the site what a training message says of its round, and return the round's number."""
    if "proximal-mu" in config:  # how Flower's FedProx strategy asks for the term
        site.training = site.training.model_validate(
            site.training.model_dump() | {"proximal_mu": config["proximal-mu"]}
        )
    site.rounds_left, server_round = config.get("rounds-left"), config["server-round"]
    if not isinstance(server_round, int):
        raise ValueError(f"server-round is {server_round!r:.40}, not a whole number")
    return server_round


def make_client_app(site_of: Callable[[Context], Site]) -> ClientApp:
    """Build the ClientApp. `site_of` is called for every message, so it should keep what is slow to load."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        site, config = site_of(context), message.content.config_records["config"]
        server_round = instruct(site, config)
        received = from_record(message.content.array_records["arrays"])
        site.loss, started = None, time.perf_counter()
        trained = as_requested(site.train(received, server_round), received, site.model, config)
        metrics = MetricRecord(dict(site.metrics(time.perf_counter() - started)))
        return Message(RecordDict({"arrays": to_record(trained), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message: Message, context: Context) -> Message:
        received = from_record(message.content.array_records["arrays"])
        loss, accuracy, examples = site_of(context).evaluate(received)
        metrics = MetricRecord({"num-examples": examples, "loss": loss, "accuracy": accuracy})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    @app.query()
    def query(message: Message, context: Context) -> Message:
        site = site_of(context)
        about = ConfigRecord({"name": site.name, "device": str(site.device)})
        metrics = MetricRecord({"num-examples": site.examples})
        return Message(RecordDict({"config": about, "metrics": metrics}), reply_to=message)

    return app
