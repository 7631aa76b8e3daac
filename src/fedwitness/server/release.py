"""Handing a model to a client, whether or not the run is still training."""

import difflib
import logging
from collections.abc import Callable, Collection
from itertools import groupby
from pathlib import Path
from typing import Literal

from torch import nn

from fedwitness.defences.notices import release_advice
from fedwitness.errors import InputError
from fedwitness.evidence import paths
from fedwitness.evidence.activity import Activity
from fedwitness.evidence.entries import Checkpoint, Choice, Revocation
from fedwitness.evidence.groups import folder_of
from fedwitness.evidence.locks import is_locked
from fedwitness.evidence.recording import Recorder
from fedwitness.evidence.run_folder import RunFolder
from fedwitness.phrases import listed
from fedwitness.server.best_round import Best, Direction, best_round
from fedwitness.server.copy_files import check_destination, write_copy
from fedwitness.server.issuer import issuer_for

Which = int | Literal["best"] | None

logger = logging.getLogger(__name__)


def release(
    run: str | Path,
    client: str,
    out: str | Path,
    *,
    model: nn.Module | None = None,
    new_client: bool = False,
    round: Which = None,
    metric: str | None = None,
    direction: Direction | None = None,
    say: Callable[[str], None] = logger.info,
) -> Path:
    """Write one client's marked copy of a round's model, once it is in the ledger, and return its path.

    The run may still be training. Unless the client trains again, a verdict on that copy is `proved`, with
    no allowance.

    Args:
        run: The run folder.
        client: The client's name.
        out: The `.safetensors` file for the tensors that the federation shared, or for adapters a PEFT
            folder.
        model: The architecture, for a run that was started with a model object.
        new_client: Allow a name that took no part in training.
        round: A finished round's number, or `"best"`. By default, the latest.
        metric: What `"best"` goes by, as `status` names it. By default `accuracy`, or the run's only metric.
        direction: Whether its `"highest"` or `"lowest"` value is best. Usual names need none.
        say: Is told which round was written, and why.
    """
    out = Path(out)
    with Recorder(folder_of(run, client), guest=True) as recorder:
        check_destination(recorder, out)
        _check_client(recorder, client, new_client)
        checkpoint, best = choose(recorder, round, metric, direction)
        issuer = issuer_for(recorder, model, checkpoint.model)
        if best:
            say(str(best))
            _record_once(recorder, best.choice)
        write_copy(recorder, issuer.issue(client, checkpoint.round, "release"), out)
        say(f"Wrote the copy of round {checkpoint.round} for {client} to {out}, and recorded it.")
        if not recorder.settings.watermark.enabled:
            logger.warning("%s carries no mark, and cannot be traced: watermark.enabled was false.", out)
        elif _may_train_on(recorder, client):
            logger.warning("The run is not over. %s", release_advice(recorder, [client]))
        if recorder.latest.round == 0:
            logger.warning("%s is the starting model: the run has not finished a round.", out)
    return out


def choose(
    run: RunFolder, round: Which, metric: str | None, direction: Direction | None
) -> tuple[Checkpoint, Best | None]:
    """Find the model to release, and what made it the best if that was asked for."""
    best = None
    if round == "best":
        best = best_round(run, metric, direction)
        round = best.round
    elif metric is not None or direction is not None:
        raise InputError("--metric and --direction go only with --round best.")
    if round is None:
        return run.latest, None
    finished = {each.round: each for each in run.checkpoints if each.finishes_round}
    if type(round) is not int or round not in finished:
        known = f"The rounds that gave one are {_spans(finished)}." if finished else "No round is finished."
        raise InputError(f"{run.folder} has no model of round {round!r:.40}. {known}")
    if run.is_pruned(number := finished[round].model):
        whole = [each.round for each in finished.values() if not run.is_pruned(each.model)]
        raise InputError(
            f"The model of round {round} was pruned. Put {run.folder / paths.model_file(number)} back from a "
            f"backup. The rounds that are whole: {_spans(whole) or 'none'}."
        )
    return finished[round], best


def _record_once(run: Recorder, choice: Choice | None) -> None:
    """The same choice for a further client tells nobody anything new."""
    if choice and not run.of_kind(Choice).where(round=choice.round, metric=choice.metric, until=choice.until):
        run.record(choice)


def _spans(numbers: Collection[int]) -> str:
    """Write rising numbers as "1, 4, 7 to 9"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return listed((f"{run[0]}" + f" to {run[-1]}" * (len(run) > 1) for run in runs), most=20)


def _check_client(run: Recorder, client: str, is_new: bool) -> None:
    if client not in run.clients and client in Activity.of(run).members:
        # Enrolled from here it would have no key, and the server would refuse the site.
        raise InputError(f"The site {client} has not connected yet. Wait for that, or give another name.")
    if client not in run.clients and not is_new:
        close = difflib.get_close_matches(client, run.clients, n=3, cutoff=0)
        raise InputError(
            f'The run has no client "{client}". Nearest names: {", ".join(close) or "none"}. '
            "To give the model to someone new, add --new-client."
        )
    if run.of_kind(Revocation).where(client=client) or client in Activity.of(run).revoked:
        raise InputError(f"{client} was revoked, and gets no further copy under that name.")


def _may_train_on(run: Recorder, client: str) -> bool:
    rounds = Activity.of(run).rounds
    is_over = run.latest.round >= rounds if rounds else not is_locked(run.folder)
    return not is_over and run.may_train(client)
