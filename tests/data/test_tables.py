"""One small table, saved in the ways that spreadsheets and people save one."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import fedwitness
from fedwitness.data import load_dataset, load_local
from fedwitness.data.numerals import as_quantity
from fedwitness.errors import InputError
from fedwitness.settings import parse_settings
from fedwitness.settings.task import DataSettings

HEADER = ["Income", "dose", "ward", "Outcome"]
WARDS = ["east", "nörth", "west"]


def patients(count=60):
    random = np.random.default_rng(0)
    incomes, doses = random.integers(20_000, 90_000, count), random.integers(1, 900, count) / 1e4
    wards = random.integers(0, 3, count)
    return [
        [str(income), "" if at % 10 == 3 else str(dose), WARDS[ward], "ill" if is_ill else "well"]
        for at, (income, dose, ward) in enumerate(zip(incomes, doses, wards, strict=True))
        for is_ill in [(income > 55_000) != (ward == 0)]
    ]


ROWS = patients()


def save(path, rows=ROWS, header=HEADER, above=(), encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([*above, header, *rows])
    return path


def changed(column, change):
    return [[change(cell) if at == column else cell for at, cell in enumerate(row)] for row in ROWS]


def load(path, **settings):
    return load_dataset(DataSettings(**{"path": path, "label": "outcome"} | settings))


@pytest.fixture
def clean(tmp_path):
    return load(save(tmp_path / "clean.csv"))


def at_site(path, federation):
    return load_local(path, federation.input_shape, federation.classes, federation.encoding)


GERMAN = [[f"{int(a):,}".replace(",", "."), b.replace(".", ","), *rest] for a, b, *rest in ROWS]
FORMS = {
    "tabs": {"delimiter": "\t"},
    "semicolons": {"delimiter": ";"},
    "decimal commas and thousands": {"rows": GERMAN, "delimiter": ";"},
    "quoted decimal commas": {"rows": changed(1, lambda cell: cell.replace(".", ","))},
    "money": {"rows": changed(0, lambda cell: f"${int(cell):,}")},
    "byte-order mark": {"encoding": "utf-8-sig"},
    "title": {"above": [["Outcome"], ["Exported on Monday", "", "", ""], []]},
    "a title of two lines": {"above": [['The "Outcome"\nof all', ""]]},
    "a footnote": {"rows": [*ROWS, ["Source: the wards"]]},
    "empty rows": {"rows": [*ROWS[:5], [], ["", "", "", ""], *ROWS[5:], []]},
    "header again": {"rows": [*ROWS[:5], HEADER, *ROWS[5:]]},
    "totals": {"rows": [*ROWS, ["Total", "", "", ""]]},
    "another order": {"rows": [row[::-1] for row in ROWS], "header": HEADER[::-1]},
    "loud header": {"header": [f" {name.upper()} " for name in HEADER]},
    "loud and decomposed text": {"rows": changed(2, lambda cell: cell.upper().replace("Ö", "O\u0308") + " ")},
    "loud labels": {"rows": changed(3, str.title)},
    "NA": {"rows": changed(1, lambda cell: cell or "NA")},
    "an index": {"rows": [[at, *row] for at, row in enumerate(ROWS)], "header": ["", *HEADER]},
    "an id": {"rows": [[at, *row] for at, row in enumerate(ROWS)], "header": ["PatientId", *HEADER]},
    "row numbers": {"rows": [[at + 1, *row] for at, row in enumerate(ROWS)], "header": ["Nr.", *HEADER]},
    "trailing delimiters": {"rows": [[*row, ""] for row in ROWS], "header": [*HEADER, ""]},
    "all quoted": {"quoting": csv.QUOTE_ALL, "lineterminator": "\r"},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_alike_at_the_server_and_at_a_site_however_it_is_saved(tmp_path, clean, form):
    path = save(tmp_path / "other.csv", **FORMS[form])
    found, site, expected = load(path), at_site(path, clean), at_site(tmp_path / "clean.csv", clean)
    assert found.encoding.digest == clean.encoding.digest
    assert found.x_train.equal(clean.x_train) and found.y_test.equal(clean.y_test)
    assert site.x_train.equal(expected.x_train) and site.y_train.equal(expected.y_train)


def test_the_features_are_the_documented_ones(tmp_path, clean):
    x = at_site(tmp_path / "clean.csv", clean).x_train
    incomes = np.array([float(row[0]) for row in ROWS])
    assert [column.name for column in clean.encoding.columns] == ["dose", "Income", "ward"]
    assert x[3, :2].tolist() == [0, 1] and x[:, 1].sum() == 6
    assert np.allclose(x[:, 2], (incomes - incomes.mean()) / incomes.std(), atol=1e-4)
    assert x[:, 4:].argmax(1).tolist() == [WARDS.index(row[2]) for row in ROWS]


def test_a_site_with_one_class_and_a_new_category_keeps_the_federations_numbers(tmp_path, clean, caplog):
    site = at_site(save(tmp_path / "site.csv", [["55000", "40", "roof", "WELL"]]), clean)
    assert site.y_train.tolist() == [1] and site.x_train[0, 4:].tolist() == [0, 0, 0, 1, 0]
    assert "'roof'" in caplog.text and "Is the unit the same?" in caplog.text


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"rows": [*ROWS, ["<5", "1", "east", "ill"]]}, "Line 62 .* '<5' in the column 'Income'"),
        ({"rows": [["1", "0", "5", "east", "ill"]]}, "Line 2 .* more cells than the header's 4"),
        ({"rows": [["1", "0", "east", "ill"], ["1\n", "0", "east", "ill", "x"]]}, "Line 3 .* more cells"),
        ({"rows": [["ill", "0", "east"]], "header": HEADER[::-1]}, "Line 2 .* fewer cells"),
        ({"rows": [['"1', "0", "east", "ill"]], "quotechar": "'"}, "quotation mark"),
        ({"rows": changed(0, lambda cell: f"{cell} kg")}, "whose numbers have no unit"),
        ({"rows": changed(0, lambda cell: f"{cell}00")}, "'Income' .* lies far from"),
        ({"rows": changed(2, lambda cell: cell[0])}, "none of the federation's categories"),
        ({"rows": [["1.234", "1", "east", "ill"]], "delimiter": ";"}, "decimals or thousands"),
        ({"rows": [["1", "1", "east", "unwell"]]}, "lacks: 'unwell'"),
        ({"header": ["Income", "dose", "room", "Outcome"]}, "no column 'ward'"),
        ({"header": ["Income", "dose", "DOSE", "Outcome"]}, "more than one column"),
        ({"header": ["Income", "", "ward", "Outcome"]}, "Column 2 .* no name"),
        ({"header": ROWS[0]}, "has no column"),
        ({"encoding": "cp1252"}, "CSV UTF-8"),
        ({"rows": []}, "no rows"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, clean, saved, message):
    with pytest.raises(InputError, match=message):
        at_site(save(tmp_path / "site.csv", **saved), clean)


def test_under_privacy_no_training_row_shapes_the_encoding(tmp_path):
    def encoding(rows):
        data = {"path": save(tmp_path / "t.csv", rows), "label": "outcome"}
        settings = parse_settings({"data": data, "clients": {"count": 3}, "privacy": {"noise_multiplier": 1}})
        return load_dataset(settings.data).encoding.digest

    edits = [[*ROWS[:at], ["1", *ROWS[at][1:]], *ROWS[at + 1 :]] for at in range(len(ROWS))]
    assert sum(encoding(rows) != encoding(ROWS) for rows in edits) == len(ROWS) // 5


@given(st.integers(-(10**12), 10**12), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_a_number_reads_back_in_each_convention(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(".,", marks))
    assert as_quantity(f"{text} kg", marks[0]) == (cents / 100, "kg")


@given(st.text("0123456789.,e+-() %²٣", max_size=12))
@example(".7.")
def test_any_text_is_a_finite_number_or_none(text):
    assert not math.isinf(as_quantity(text, ".")[0])


def test_a_table_trains_traces_and_predicts(tmp_path, cli):
    rows = patients(1500)
    table = {"path": save(tmp_path / "all.csv", rows), "label": "OUTCOME"}
    task = {"rounds": 4, "model": {"name": "mlp"}, "data": table, "training": {"lr": 0.05}}
    settings = parse_settings(task | {"clients": {"count": 3}, "simulation": {"backend": "inline"}})
    run = fedwitness.simulate(settings, tmp_path / "run")
    assert fedwitness.trace(fedwitness.release(run, "client-1", tmp_path / "c.safetensors"), run).accused == [
        "client-1"
    ]
    new = save(tmp_path / "new.csv", [row[:3] for row in rows[:40]], HEADER[:3])
    answers = fedwitness.predict(run, new, fedwitness.Sampling(samples=50))
    assert sum(a.label == (row[3] == "well") for a, row in zip(answers, rows, strict=False)) >= 34
    told = json.loads(cli("predict", new, "--run", run, "--samples", 50, "--json").out)["predictions"]
    assert {(0, "ill"), (1, "well")} <= {(each["label"], each["class"]) for each in told}
    assert fedwitness.read_table(new, run / "encoding.json").shape == torch.Size([40, 9])
