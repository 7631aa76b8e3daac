"""The two Flower apps, for `flwr run`. Whatever is private reaches them by the environment or the node."""

import os
from functools import partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedwitness.errors import InputError

CONFIG, FEDERATION, RUN = "FEDWITNESS_CONFIG", "FEDWITNESS_FEDERATION", "FEDWITNESS_RUN"

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def coordinate(grid: Grid, context: Context) -> None:
    """Run the federation's rounds, as its ServerApp."""
    # Each side imports only its own half: a site has no use for the code that handles secrets.
    from fedwitness.deployment.common.task import Task
    from fedwitness.deployment.coordinator.final_copies import require_delivered
    from fedwitness.deployment.coordinator.serving import coordinating
    from fedwitness.reports.progress import show_round
    from fedwitness.reports.terminal import progress
    from fedwitness.server.started import as_started
    from fedwitness.settings import load_settings

    if unset := [name for name in (CONFIG, FEDERATION, RUN) if not os.environ.get(name)]:
        raise InputError(f"Set {', '.join(unset)} in the SuperLink's environment, to absolute paths.")
    federation, out = Path(os.environ[FEDERATION]), Path(os.environ[RUN])
    settings, started = as_started(load_settings(os.environ[CONFIG]), out)
    task = Task.of_server(settings, started)
    with coordinating(settings, federation, out, grid, task, progress) as coordinator:
        missed = coordinator.run(partial(show_round, rounds=settings.rounds))
    require_delivered(missed)
    progress("Every site has the final model.")


@client_app.train()
@client_app.evaluate()
@client_app.query("release")
def participate(message: Message, context: Context) -> Message:
    """Answer a message as the site whose kit and data the node's config names."""
    from fedwitness.deployment.common.kit import RECEIVED, Kit
    from fedwitness.deployment.site.participant import Participant
    from fedwitness.deployment.site.terms import Terms

    given = {name: str(value) for name, value in context.node_config.items()}
    if not {"kit", "data"} <= given.keys():
        raise InputError("""Start the SuperNode with --node-config 'kit="FOLDER" data="PATH"'.""")
    kit = Kit.open(Path(given["kit"]), Path(given["key"]) if "key" in given else None)
    out = Path(given.get("out", kit.folder / RECEIVED))
    if refused := {"epsilon", "delta", "pin"} & given.keys():
        raise InputError(
            f"A stock SuperNode runs any app that its server sends, so it cannot enforce {min(refused)}. Use "
            "`fedwitness client`."
        )
    terms = Terms(
        secure=given["secure"].lower() != "false" if "secure" in given else None,
        min_sites=int(given["min-sites"]) if "min-sites" in given else None,
    )
    site = Participant(kit, Path(given["data"]), out, given.get("device", "auto"), terms=terms)
    site.kept = context.state  # each message has a process of its own
    return site(message, context)
