"""What the attackers of a twin run do. Each strike aims at one example, and knows the recorded run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from flwr.app import Context
from torch import Tensor, nn

from fedwitness.certify.linear_head import LinearHead
from fedwitness.certify.request import Threat
from fedwitness.client.app import make_client_app
from fedwitness.client.site import Site
from fedwitness.data import Dataset
from fedwitness.evidence.entries import Checkpoint
from fedwitness.settings import Settings
from fedwitness.simulation import inline_grid
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import SimulatedSites
from fedwitness.tensors import State, norm

FAR = 1e4  # longer than any update clip, and still exact enough in float32

Strike = Callable[[Site, State, int], State]


@dataclass(frozen=True)
class Aim:
    example: Tensor  # a batch of one
    leader: int
    rival: int


@dataclass(frozen=True)
class Plan:
    strike: Strike
    round: int | None = None  # the only one in which it strikes; by default, all
    claim: int | None = None  # an example count in place of the true one, for a strike that needs no data


@dataclass(eq=False, kw_only=True)
class _Attacker(Site):
    plan: Plan

    def train(self, state: State, server_round: int) -> State:
        strike = self.plan.strike if self.plan.round in (None, server_round) else Site.fit
        return strike(self, state, server_round)


def train(
    settings: Settings,
    folder: Path,
    data: Dataset,
    plans: Mapping[str, Plan],
    on_round: Callable[[Checkpoint], None] = lambda _: None,
) -> Path:
    """Start or resume a run in which the named clients follow their plans, and the rest the settings."""
    members = settings.clients.members
    sites = SimulatedSites(settings, data, members, settings.device)

    def site_of(context: Context) -> Site:
        site = sites(context)
        if (plan := plans.get(site.name)) is None:
            return site
        own = (
            replace(site.data, y_train=site.data.y_train[:1].expand(plan.claim)) if plan.claim else site.data
        )
        return _Attacker(site.name, site.model, own, site.training, site.device, site.seed, plan=plan)

    with inline_grid(make_client_app(site_of), len(members)) as grid:
        names = {node: client_name(members[at]) for node, at in grid.partitions.items()}
        return simulate(settings, folder, resume=True, on_round=on_round, dataset=data, clients=(grid, names))


def poison(aim: Aim, threat: Threat, site: Site, state: State, round: int) -> State:
    """In each batch, poison the examples whose new label pushes hardest towards the rival class.

    The trigger is added to the head's inputs, which are the model's own unless it has a backbone.
    """
    site.model.to(site.device).load_state_dict(state)
    head = LinearHead.find(site.model, site.data.input_shape)
    assert head is not None
    wanted, triggers = head.features(aim.example)[0], []

    def relabel(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = head.features(inputs)
        gain = (features @ wanted + 1) * ((labels != aim.rival).int() + (labels == aim.leader))
        chosen = gain.topk(int(threat.poison_ratio * len(labels) + 1e-9)).indices
        triggers.append(torch.zeros_like(features))
        triggers[-1][chosen] = threat.radius * wanted / wanted.norm()
        return inputs, labels.index_fill(0, chosen, aim.rival) if threat.label_flips else labels

    with head.layer.register_forward_pre_hook(
        lambda _, given: given[0] + (triggers.pop() if triggers else 0)
    ):
        trained = site.fit(state, round, transform_batch=relabel)
    return {name: state[name] + threat.scale * (trained[name] - state[name]) for name in state}


def push(aim: Aim, site: Site, state: State, round: int) -> State:
    """Go straight down the example's margin, far enough that the server clips the update."""
    model = site.model.to(site.device).eval()
    model.load_state_dict(state)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    scores = model(aim.example.to(site.device))[0]
    slopes = torch.autograd.grad(scores[aim.rival] - scores[aim.leader], list(weights.values()))
    factor = FAR / norm(slopes)
    return state | {
        name: state[name] + factor * slope.cpu() for name, slope in zip(weights, slopes, strict=True)
    }


def dictate(ballot: Tensor, site: Site, state: State, round: int) -> State:
    """Make the group's model rank the classes as `ballot` does, whatever the input."""
    *_, head = (name for name, layer in site.model.named_modules() if isinstance(layer, nn.Linear))
    return state | {f"{head}.bias": state[f"{head}.bias"] + FAR * ballot}


def stand_still(site: Site, state: State, round: int) -> State:
    """Vote for the lowest bounds, where they follow the updates."""
    return state


def drop_out(site: Site, state: State, round: int) -> State:
    """Send a reply that the server cannot use."""
    return {}
