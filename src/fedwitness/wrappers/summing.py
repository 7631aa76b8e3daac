"""Secure sums around a wrapped strategy, on either API: who may be sent a copy, and the steps after that."""

import logging
from collections.abc import Callable, Mapping

from flwr.serverapp import Grid

from fedwitness.errors import InputError
from fedwitness.secure.messages import Greet, text_in
from fedwitness.server.engine import Engine
from fedwitness.server.exchange import window_for
from fedwitness.server.host import Host
from fedwitness.server.secure_sums import Line
from fedwitness.tensors import size_in_bytes
from fedwitness.wrappers.relays import Relays

TIMEOUT = 3600.0  # for a step, unless the app gives its own for a round: as long as Flower's loop waits
NO_MOD = "Give the ClientApp mods=[fedwitness.SecureMod()], in place of any mod for Flower's SecAgg+."
OURS = (
    "Set aggregation.secure = true, take out SecAggPlusWorkflow, and put fedwitness.SecureMod() in the place "
    "of secaggplus_mod."
)
SECAGG = (
    "The app uses Flower's SecAgg+, whose masks grow from seeds of 32 bits: a server can try them all, and "
    "so read each update. Nothing clips its clients either, so a verdict on a training copy is only "
    f'"measured". To mend both: {OURS}'
)
NOT_A_MEAN = (
    "{} may need each client's update, and under aggregation.secure the server sees only their mean. Wrap "
    "FedAvg, FedProx, FedAvgM, FedAdam, FedAdagrad or FedYogi, with Flower's own start and aggregation, and "
    "weighed by num-examples. Of Flower's privacy wrappers, only ClientSideFixedClipping fits."
)

Nodes = Mapping[str, tuple[int, str]]  # each client's node, and the type of its training message

logger = logging.getLogger(__name__)


class Summing:
    """Runs the steps of a wrapped app's secure rounds, on the grid that its training messages took."""

    def __init__(self, host: Host | None) -> None:
        self._host = host
        self._masking: set[int] = set()  # nodes that are known to mask their updates
        self.timeout = TIMEOUT

    def admit(self, engine: Engine, grid: Grid, nodes: Nodes) -> set[str]:
        """Give those of a round's clients that may train. A node without the mod would answer in the clear.

        Raises InputError if a run's first round has too few.
        """
        self._grid, self._nodes = grid, dict(nodes)
        # A host's nodes are our own.
        unknown = {c: Greet() for c, (node, _) in nodes.items() if not (self._host or node in self._masking)}
        admitted = nodes.keys() - unknown.keys()
        for client, answer in self._line(engine)(unknown):
            if isinstance(answer, str) or text_in(answer) is None:
                logger.warning("%s is left out: it does not answer as a node that masks. %s", client, NO_MOD)
            else:
                admitted.add(client)
                self._masking.add(nodes[client][0])
        if len(admitted) < (needed := engine.run.settings.aggregation.min_sites) and not engine.run.copies:
            advice = NO_MOD if len(admitted) < len(nodes) else "Have the strategy wait for, and ask, more."
            raise InputError(
                f"Only {len(admitted)} clients can take part in the first secure sum, and "
                f"aggregation.min_sites is {needed}. {advice}"
            )
        return admitted

    def sum_up(self, engine: Engine, relays: Relays, check: Callable[[], None]) -> dict[str, int]:
        """Get the sums of the open round, and give the weight of each client that is in them."""
        round = engine.secure
        assert round
        if round.addressed:
            round.sum_up(self._line(engine), check)
        weights = {client: round.flush().weights[client] for client in round.accepted}
        for client, weight in weights.items():  # any one client may have shaped all that a mean says
            relays.hear(client, f"sum of {client}", [weight, round.means])
        return weights

    def _line(self, engine: Engine) -> Line:
        window = (self._host and self._host.window) or window_for(size_in_bytes(engine.issuer.reference))
        return Line(self._grid, self._nodes, engine.round.number, self.timeout, window)
