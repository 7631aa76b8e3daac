"""One run, and what becomes of its copies: their accuracy, the paper's measures, and the verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from fedwitness.client.site import Site
from fedwitness.data import Dataset, load_dataset
from fedwitness.evidence.recording import Recorder
from fedwitness.models import accuracy
from fedwitness.models.evaluation import on_device_of
from fedwitness.server.issuer import Issuer
from fedwitness.server.rules.table import rule_for
from fedwitness.server.training_round import TrainingRound
from fedwitness.settings import Settings
from fedwitness.simulation.nodes import client_name
from fedwitness.simulation.simulate import simulate
from fedwitness.simulation.sites import SimulatedSites, data_settings
from fedwitness.tensors import State, pick_device
from fedwitness.verification.trace import Verifier
from fedwitness.watermark.triggers.decoder import tracking

Survey = dict[str, Any]
STAGES = ("delivered", "sent", "trained")
TRIGGERS_AT_ONCE = 512


def survey(settings: Settings, leakers: int, stages: Sequence[str] = ("delivered", "trained")) -> Survey:
    """Train, release the final model, and follow the copies of `leakers` evenly spaced clients.

    Each has a released copy, as `delivered`, and a copy for one more round, as `sent` and as `trained`.
    Those of `stages` are read. As in the paper, the gap and TAcc are of the trained ones.
    """
    data, curve = load_dataset(data_settings(settings)), []
    with TemporaryDirectory() as temporary:
        folder = Path(temporary) / "run"
        simulate(settings, folder, dataset=data, on_round=lambda finished: curve.append(finished.accuracy))
        if not settings.watermark.enabled:
            return {"curve": curve}
        count = settings.clients.count
        chosen = sorted({place * count // leakers for place in range(leakers)})
        with Recorder(folder) as run:
            issuer = Issuer(run, run.architecture.build(), settings.device)
            delivered = _release(issuer, chosen)
            # Before the further round, which would count against the released copies too.
            verdicts = {"delivered": _verdicts(folder, delivered)} if settings.watermark.has_code else {}
            sent, trained = _further_round(issuer, sites_of(settings, data, chosen))
            held = dict(zip(STAGES, (delivered, sent, trained), strict=True))
            result = {stage: {"wsr": _own_rate(issuer, held[stage])} for stage in stages}
            rates = _success_rates(issuer, list(trained.values()), list(run.clients))
            result["trained"] = asdict(tracking(rates, [run.clients[client].row for client in trained]))
            scores = [accuracy_of(issuer.model, copy, data) for copy in delivered.values()]
        for stage in stages if verdicts else ():
            result[stage] |= verdicts.get(stage) or _verdicts(folder, held[stage])
        return {"curve": curve, "copies": scores, **result}


def sites_of(settings: Settings, data: Dataset, members: Sequence[int]) -> list[Site]:
    shares = SimulatedSites(settings, data, members, settings.device)
    model, device = shares.new_model(), pick_device(settings.device)
    return [
        Site(client_name(index), model, shares.data_of(index), settings.training, device, settings.seed)
        for index in members
    ]


def accuracy_of(model: nn.Module, state: State, data: Dataset) -> float:
    model.load_state_dict(state)
    return accuracy(model, data.x_test, data.y_test)


def points_lost(marked: Survey, unmarked: Survey, rounds: int = 1) -> tuple[float, float, float]:
    """By the global model over its last `rounds`, and by the mean and the worst copy on top of that."""
    lost = fmean(unmarked["curve"][-rounds:]) - fmean(marked["curve"][-rounds:])
    copies = [lost + marked["curve"][-1] - score for score in marked["copies"]]
    return round(100 * lost, 2), round(100 * fmean(copies), 2), round(100 * max(copies), 2)


def traced(surveys: Sequence[Survey], stage: str) -> str | None:
    """None without a code: triggers alone give an argmax, but no verdict."""
    if "traced" not in surveys[0][stage]:
        return None
    return f"{sum(each[stage]['traced'] for each in surveys)}/{sum(len(each['copies']) for each in surveys)}"


def innocents_accused(surveys: Sequence[Survey]) -> int | None:
    if "traced" not in surveys[0]["trained"]:
        return None
    return sum(each[stage]["innocents"] for each in surveys for stage in STAGES if stage in each)


def _release(issuer: Issuer, chosen: Sequence[int]) -> dict[str, State]:
    """Every client is a candidate: it has a decoder row, and a code in the ledger where there are codes."""
    run, copies = issuer.run, {}
    for index in range(run.settings.clients.count):
        run.enrol(client_name(index))
    for index in range(run.settings.clients.count):
        if index in chosen:
            copies[client_name(index)] = issuer.issue(client_name(index), run.latest.round, "release")
        elif run.settings.watermark.has_code:
            issuer.issue(client_name(index), run.latest.round, "release")
    return copies


def _further_round(issuer: Issuer, sites: Sequence[Site]) -> tuple[dict[str, State], dict[str, State]]:
    """The copies that these sites are sent in one more round, and the models that they send back."""
    round = TrainingRound(issuer, issuer.run.latest.round + 1, rule_for(issuer))
    sent, trained = {site.name: round.copy_for(site.name) for site in sites}, {}
    for site in sites:
        trained[site.name] = site.train(sent[site.name], round.number)
        round.accept(site.name, trained[site.name], len(site.data.y_train))
    round.finish(lambda _: None)
    return sent, trained


def _own_rate(issuer: Issuer, copies: Mapping[str, State]) -> float:
    """The mean WSR of copies on their own clients' triggers."""
    return fmean(float(_success_rates(issuer, [copy], [client])) for client, copy in copies.items())


def _success_rates(issuer: Issuer, suspects: Sequence[State], clients: Sequence[str]) -> Tensor:
    """Each suspect's WSR on each of these clients' triggers."""
    run, model = issuer.run, issuer.model
    suspects = [on_device_of(model, suspect) for suspect in suspects]
    scheme, enrolled, rates = run.scheme, [run.clients[client] for client in clients], []
    rows, step = scheme.decoder(len(run.clients)), max(1, TRIGGERS_AT_ONCE // len(scheme.sources))
    for first in range(0, len(enrolled), step):
        some = enrolled[first : first + step]
        inputs = scheme.as_inputs(torch.cat([scheme.triggers(each.client) for each in some]), model)
        decoded = torch.stack([scheme.decoded(inputs, model, weights, rows) for weights in suspects]).cpu()
        own = torch.tensor([each.row for each in some])[:, None]
        rates.append((decoded.view(len(suspects), len(some), -1) == own).float().mean(2))
    return torch.cat(rates, 1)


def _verdicts(run: Path, copies: Mapping[str, State]) -> dict[str, float]:
    verifier = Verifier(run)
    verdicts = {client: verifier.trace(copy) for client, copy in copies.items()}
    own = [
        next((each.log10_p for each in verdict.clients if each.name == client), 0.0)
        for client, verdict in verdicts.items()
    ]
    return {
        "traced": sum(client in verdict.accused for client, verdict in verdicts.items()),
        "proved": sum(
            v.accused[:1] == [name] and v.clients[0].basis == "proved" for name, v in verdicts.items()
        ),
        "largest_allowance": max(verdict.clients[0].allowance for verdict in verdicts.values()),
        "innocents": sum(len(set(verdict.accused) - {client}) for client, verdict in verdicts.items()),
        "weakest_log10_p": max(own),
    }
