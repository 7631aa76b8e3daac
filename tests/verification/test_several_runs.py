import json

import pytest
import torch
from models.apps import federate
from models.zoo import build

from fedwitness import InputError, Verifier


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs of one model and one of another, each with a leak of its client-1."""
    folder, leaks = tmp_path_factory.mktemp("runs"), {}
    for name, kind in ("a", "Conv1d"), ("b", "Conv1d"), ("other", "one logit"):
        names = {"names": lambda node, name=name, seen={}: seen.setdefault(node, f"{name}-{len(seen)}")}
        torch.save(federate(*build(kind), folder / name, **names)[1][1].state_dict(), folder / f"{name}.pt")
        leaks[name] = Verifier(folder / name).trace(folder / f"{name}.pt")
    return folder, leaks


@pytest.mark.parametrize("leak", ["a", "b", "other"])
def test_every_run_is_searched_within_one_bound(runs, cli, leak):
    folder, alone = runs
    options = [part for name in alone for part in ("--run", folder / name)]
    verdict = json.loads(cli("trace", folder / f"{leak}.pt", *options, "--json").out)
    assert verdict["accused"] == alone[leak].accused != []
    assert verdict["clients"][0]["run"] == str(folder / leak)
    searched = [leak] if leak == "other" else ["a", "b"]
    assert verdict["tests"] == sum(alone[name].tests for name in searched)
    assert sum("was not searched" in note for note in verdict["notes"]) == 3 - len(searched)


def test_a_run_given_twice_counts_once(runs):
    folder, alone = runs
    assert Verifier([folder / "a"] * 2).trace(folder / "a.pt").tests == alone["a"].tests


def test_keys_must_pair_with_runs(runs):
    with pytest.raises(InputError, match="one for each"):
        Verifier([runs[0] / name for name in runs[1]], ["first.pem", "second.pem"])
