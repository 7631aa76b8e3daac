"""The search that all sources of vectors share."""

from dataclasses import replace
from functools import partial

import pytest
from federations import federate
from runs import small_settings

from fedwitness.evidence.origins import id_of
from fedwitness.evidence.reading import Evidence
from fedwitness.verification.search import ROUTINE_WORK, Routine, Search, Source
from fedwitness.verification.statistics.exposure import Exposure
from fedwitness.verification.statistics.scoring import LayerReading, marked_copies

MODELS, THRESHOLD = [0, 1, 2, 3], 7.0
COSTLY = Routine(work=lambda copies: ROUTINE_WORK)


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    settings = small_settings(rounds=len(MODELS), model={"name": "mlp"})
    return Evidence.open(federate(settings, tmp_path_factory.mktemp("search") / "run").run)


def source_with_code(evidence, model, **options):
    """Its one vector is the code of that model's first copy."""
    layer, (rows, columns) = next(iter(evidence.carrier_shapes.items()))
    code = evidence.keys.code(id_of(marked_copies(evidence, model)[0]), layer).gaussian(rows, columns)
    reading = {layer: LayerReading(range(rows), code.flatten())}
    return Source(MODELS, partial(marked_copies, evidence), lambda *_: [reading], **options)


@pytest.mark.parametrize(
    ("leaked", "routine", "all_rounds", "read"),
    [
        (0, COSTLY, False, 2),
        (1, COSTLY, False, 3),
        (1, replace(COSTLY, until_found=False), False, 1),
        (0, Routine(work=lambda copies: 0, models=3), False, 3),
        (0, Routine(work=lambda copies: 0), False, 4),
        (0, COSTLY, True, 4),
        (0, None, False, 4),
    ],
)
def test_a_scan_stops_after_its_routine_at_a_model_that_names_nobody_new(
    evidence, leaked, routine, all_rounds, read
):
    search = Search(Exposure(evidence), len(evidence.copies), THRESHOLD, all_rounds)
    scan = search.scan(source_with_code(evidence, leaked, routine=routine))
    assert {score.copy.model for score in search.scores} == set(MODELS[:read])
    assert [score.copy for score in search.passing] == marked_copies(evidence, leaked)[: int(leaked < read)]
    assert [f"the {len(MODELS) - read} rounds" in note for note in scan.notes] == [True] * (
        read < len(MODELS)
    )


def test_a_search_refuses_a_test_that_is_not_paid_for(evidence):
    tests = sum(len(marked_copies(evidence, model)) for model in MODELS)
    search, source = Search(Exposure(evidence), tests, THRESHOLD), source_with_code(evidence, 0)
    search.scan(source)
    with pytest.raises(RuntimeError, match="more tests"):
        search.scan(source)
