"""Attackers that plan together: one trigger, pooled data and, if they hide, one update."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedwitness.client.site import Site
from fedwitness.data import Dataset
from fedwitness.data.backdoor_triggers import Patch
from fedwitness.defences.clipping import typical_norm
from fedwitness.defences.recorded_rules import bounds_of, norm_votes
from fedwitness.defences.standings import Standings
from fedwitness.errors import InputError
from fedwitness.evidence.entries import Drop
from fedwitness.models.plain import load_state
from fedwitness.server.budget import expected_clients
from fedwitness.server.issuer import Issuer
from fedwitness.server.own_code import call, taking_turn
from fedwitness.server.vectors import described, flattened, is_real
from fedwitness.settings import Settings
from fedwitness.settings.section import OwnFunction
from fedwitness.simulation.adaptive.examples import Examples
from fedwitness.simulation.adaptive.room import Room, chosen_by_krum, clipped
from fedwitness.simulation.adaptive.trigger_files import load_trigger, save_trigger
from fedwitness.simulation.adaptive.trigger_search import search_trigger
from fedwitness.simulation.adaptive.update_search import search_update
from fedwitness.simulation.attack_round import AttackRound, replies_with
from fedwitness.simulation.backdoor import Backdoor, plant
from fedwitness.simulation.sites import SimulatedSites
from fedwitness.tensors import State, pick_device, trainable_names

BY_COORDINATE = ("median", "trimmed-mean")

logger = logging.getLogger(__name__)


def check_knowledge(settings: Settings) -> None:
    """Refuses attackers that are to stay within something that the run does not have."""
    within = settings.attack.stay_within if settings.attack else None
    if within == "clip" and settings.aggregation.update_clip == "off":
        raise InputError('attack.stay_within is "clip", but aggregation.update_clip is "off".')
    if within == "spread" and _hides_updates(settings):
        raise InputError(
            'attack.stay_within = "spread" reads the honest updates. TopAgg sends none, and under [privacy] '
            'that would leak more of them than epsilon allows for. Use "clip".'
        )


def _hides_updates(settings: Settings) -> bool:
    return settings.privacy is not None or settings.aggregation.rule == "topagg"


@dataclass(frozen=True)
class Reply:
    """An honest client's reply, with the copy that it answers."""

    sent: State
    trained: State
    examples: int


class Coalition:
    """Makes the replies of attackers that plan together."""

    def __init__(self, backdoor: Backdoor, settings: Settings, data: Dataset, issuer: Issuer) -> None:
        self._backdoor, self._attack, self._settings = backdoor, backdoor.attack, settings
        self._issuer, self._run, self._device = issuer, issuer.run, pick_device(settings.device)
        sites = SimulatedSites(settings, data, self._attack.attackers, settings.device)
        self._model = sites.new_model().to(self._device)
        self._names = trainable_names(self._model)
        self._sites = {
            name: Site(
                name, self._model, sites.data_of(index), settings.training, self._device, settings.seed
            )
            for name, index in backdoor.numbers.items()
        }
        self._own = self._attack.own_functions.get("kind")
        self.watches = bool(self._attack.stay_within or self._own) and not _hides_updates(settings)
        self.exposed: list[str] = []  # whose copies or updates the last strike could pass on as another's
        if isinstance(backdoor.trigger, Patch) and (struck := self._latest_strike()):
            backdoor.trigger = load_trigger(self._run, struck, backdoor.trigger)

    def strike(
        self, round: int, copies: Mapping[str, State], honest: Mapping[str, Reply]
    ) -> dict[str, Reply]:
        """The replies of the attackers that hold these copies. `honest` is empty unless it `watches`."""
        sites, first = [self._sites[name] for name in copies], next(iter(copies.values()))
        batch_size, seed = self._settings.training.batch_size, sites[0].round_seed(round)
        examples = Examples([site.data for site in sites], batch_size, seed, self._device)
        if isinstance(self._backdoor.trigger, Patch):
            patch = search_trigger(self._holding(first), self._backdoor.trigger, examples, self._attack)
            save_trigger(self._run, round, patch)
            self._backdoor.trigger = patch
        self.exposed = list(copies)
        usual = round, sites, list(copies.values()), self._attack, self._backdoor.trigger
        if self._own:
            with taking_turn(self._own, self._run.folder, seed, self._latest_strike(), round) as state:
                view = AttackRound(*usual, partial(self._watch, honest), state)
                updates = self._own_updates(self._own, view)
        elif self._attack.stay_within:
            update = self._hidden_update(view := AttackRound(*usual), copies, honest, examples)
            updates = update + torch.stack([self._base(each) - self._flat(each) for each in copies.values()])
        else:
            updates = plant(view := AttackRound(*usual))
        replies = zip(copies.items(), replies_with(view, updates), strict=True)
        return {name: Reply(copy, trained, self._size(name)) for (name, copy), trained in replies}

    def _own_updates(self, own: OwnFunction, round: AttackRound) -> Tensor:
        """Values that are not finite are an attack like any other, which the server's screening meets."""
        shape = len(round.attackers), len(self._flat(self._issuer.reference))
        if not is_real(updates := call(own, round), shape, shape[1:]):
            raise InputError(
                f"{own} returned {described(updates)} in round {round.number}. It must return a tensor of "
                f"real numbers, of shape {shape} or {shape[1:]}."
            )
        return updates.detach().cpu().expand(shape)

    def _watch(self, honest: Mapping[str, Reply]) -> Tensor:
        if not self.watches:
            raise InputError("Under TopAgg, honest clients send ballots, so round.honest has no updates.")
        self.exposed += honest
        replies = (honest[name] for name in sorted(honest, key=lambda name: (len(name), name)))
        rows = [self._flat(each.trained) - self._flat(each.sent) for each in replies]
        return torch.stack(rows) if rows else torch.empty(0, len(self._flat(self._issuer.reference)))

    def _hidden_update(
        self, round: AttackRound, copies: Mapping[str, State], honest: Mapping[str, Reply], examples: Examples
    ) -> Tensor:
        attack, rule, first = self._attack, self._settings.aggregation, next(iter(copies.values()))
        share, number = self._share(list(copies), honest), round.number
        self.exposed += honest
        if self.watches and not honest:
            logger.warning("round %d has no honest update, so the attackers go by their own training", number)
            honest = {n: Reply(c, self._sites[n].fit(c, number), self._size(n)) for n, c in copies.items()}
        updates = {name: self._flat(each.trained) - self._base(each.sent) for name, each in honest.items()}
        clip = self._clip(number, list(copies), updates)
        if attack.stay_within == "spread":
            seen = clipped(torch.stack(list(updates.values())).to(self._device), clip)
            room = Room.among(seen, clip, rule.rule in BY_COORDINATE)
        else:
            room = Room.under_clip(clip or 0.0, self._flat(first).to(self._device))

        def batch() -> tuple[Tensor, Tensor]:
            return round.backdoor(*examples.batch())

        offset = search_update(self._holding(first), room, share, batch, attack.steps)
        if attack.stay_within == "spread" and rule.rule == "krum":
            offset = chosen_by_krum(seen, offset, len(copies), rule.krum_malicious)
        return (room.centre + offset).cpu()

    def _clip(self, round: int, attackers: list[str], updates: Mapping[str, Tensor]) -> float | None:
        """A norm that the server will not clip, though the attackers' own norms are votes on its clip."""
        run, bounds = self._run, bounds_of(self._run)
        if not bounds.update_clip_follows:
            return bounds.update_clip
        norms = {name: float(each.norm()) for name, each in updates.items()}
        norms |= dict.fromkeys(attackers, min(norms.values()))
        votes = norm_votes(run, round - 1), norm_votes(run, round) | norms
        clip = bounds.clip_at(max(bounds.vote(typical_norm(each.values())) for each in votes)) or 0.0
        standings = Standings(run).before()
        return clip * min(standings.widening(name, 1) for name in attackers)

    def _share(self, attackers: list[str], honest: Mapping[str, Reply]) -> float:
        """About how much of the attackers' offset reaches the global model."""
        rule = self._settings.aggregation
        if rule.rule == "krum":
            return min(1, len(attackers) / rule.krum_keep)
        if not self.watches:
            return min(1, len(attackers) / expected_clients(self._settings))
        claims = {name: each.examples for name, each in honest.items()}
        weights = (
            Standings(self._run).before().weights(claims | {name: self._size(name) for name in attackers})
        )
        return sum(weights[name] for name in attackers) / sum(weights.values())

    def _latest_strike(self) -> int | None:
        """By the ledger, since secret sampling can pass the attackers over."""
        run = self._run
        asked = [(part.client, each.round) for each in run.checkpoints for part in each.contributions]
        asked += [(drop.client, drop.round) for drop in run.of_kind(Drop).where(stage="train")]
        rounds = (at for client, at in asked if at <= run.latest.round and self._backdoor.strikes(client, at))
        return max(rounds, default=None)

    def _size(self, name: str) -> int:
        return len(self._sites[name].data.y_train)

    def _holding(self, state: State) -> nn.Module:
        """In eval mode, since it is the global model's answers that count."""
        load_state(self._model, state)
        for layer in self._model.eval().modules():
            if isinstance(layer, nn.RNNBase):
                layer.train()  # cuDNN gives no gradient otherwise
        return self._model

    def _flat(self, state: State) -> Tensor:
        return flattened(state, self._names)

    def _base(self, sent: State) -> Tensor:
        """What the server takes from a reply to get its update."""
        return self._flat(sent if self._settings.aggregation.rebase else self._issuer.reference)
