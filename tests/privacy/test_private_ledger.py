"""Nothing that an auditor gets of a private simulation confirms a guess of its training data."""

import json
from dataclasses import replace

import pytest
from runs import small_settings

from fedwitness import simulate
from fedwitness.data import load_dataset
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence


def test_the_digest_stays_with_the_operator_and_still_guards_a_resume(tmp_path, cli):
    settings = small_settings(rounds=1, data={"train_limit": 80}, privacy={"noise_multiplier": 0.01})
    data = load_dataset(settings.data)
    run, twin = (simulate(settings, tmp_path / name, dataset=data) for name in ("run", "twin"))
    export, key = tmp_path / "export", run / "public-key.pem"
    assert cli("export", run, "--out", export).code == 0
    assert cli("ledger", "verify", export, "--public-key", key).code == 0
    files = [path for path in export.rglob("*") if path.is_file()]
    assert files and not any(data.training_digest.encode() in path.read_bytes() for path in files)
    # Without the salt, the hash of the file would serve as well as the digest.
    ours, theirs = (json.loads(Evidence.open(each).entries.line(0))["files"] for each in (run, twin))
    assert [name for name in ours if ours[name] == theirs[name]] == ["encoding.json"]

    exported = Evidence.open(export, key)
    assert (exported.simulated, exported.training_digest) == (True, None)
    assert Evidence.open(run).training_digest == data.training_digest

    longer = settings.model_copy(update={"rounds": 2})
    neighbour = replace(data, y_train=data.y_train.roll(1))
    with pytest.raises(InputError, match="other training data"):
        simulate(longer, run, resume=True, dataset=neighbour)
    assert Evidence.open(simulate(longer, run, resume=True, dataset=data)).latest.round == 2
