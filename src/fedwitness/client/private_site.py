"""A site that sends nothing of its data but through DP-SGD, within its own budget."""

from dataclasses import dataclass, field

from torch import nn

from fedwitness.client.account import AccountFiles
from fedwitness.client.private_training import train_privately
from fedwitness.client.site import Refusal, Site
from fedwitness.tensors import State, digest, state_of

WITHHELD = "the site trains privately, and withholds scores on its data"


@dataclass(eq=False, kw_only=True)
class PrivateSite(Site):
    """All its replies together are (epsilon, delta)-private for each example, whatever it is sent."""

    account: AccountFiles
    _last: tuple[object, State] | None = field(default=None, init=False)  # a request, and its reply

    def check_training(self, state: State, server_round: int) -> None:
        if not self._repeats(self._request(state, server_round)):
            self.account.read().quote(self.training, server_round, self._rounds_left)

    def train(self, state: State, server_round: int) -> State:
        """Train, pay, and only then give the reply. A round that is repeated gets the same one, for free."""
        request = self._request(state, server_round)
        if not self._repeats(request):
            self._last = None  # training needs the memory
            self._last = request, self._train_and_pay(state, server_round)
        assert self._last
        return self._last[1]

    def evaluate(self, state: State) -> tuple[float, float, int]:
        raise Refusal(WITHHELD)

    def check_evaluating(self) -> None:
        raise Refusal(WITHHELD)

    @property
    def examples(self) -> int:
        return self.account.read().examples

    def metrics(self, seconds: float) -> dict[str, int | float]:
        return {"num-examples": self.examples}

    def _train_and_pay(self, state: State, server_round: int) -> State:
        account, model = self.account.read(), self._holding(state)
        payment = account.quote(self.training, server_round, self._rounds_left)
        try:
            train_privately(
                model,
                self.data.x_train,
                self.data.y_train,
                self.training,
                clip=account.budget.max_grad_norm,
                noise_multiplier=payment.noise_multiplier,
                rate=payment.sampling_rate,
                steps=payment.steps,
                expected_batch=payment.sampling_rate * account.examples,
            )
        except Exception:  # the server hears of a failure, so it must not come free. A kill sends nothing.
            self.account.pay(payment)
            raise
        self.account.pay(payment)
        return state_of(model) | _untrained(state, model)

    def _request(self, state: State, server_round: int) -> object:
        return digest(state), server_round, self.training

    def _repeats(self, request: object) -> bool:
        return self._last is not None and self._last[0] == request

    @property
    def _rounds_left(self) -> int:
        if not isinstance(self.rounds_left, int) or self.rounds_left < 1:
            raise Refusal("the site trains privately, and the server does not say how many rounds are left")
        return self.rounds_left


def _untrained(received: State, model: nn.Module) -> State:
    """Give the buffers and frozen weights as they came, whatever the model's code did to them."""
    trained = {name for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    return {name: tensor for name, tensor in received.items() if name not in trained}
