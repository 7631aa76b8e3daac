"""What each column of a table is taken for, and which of its values leave the server."""

import csv
import json
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedwitness
from fedwitness.data import load_dataset, load_local
from fedwitness.data.dates import CLEAR, DAY_FIRST, as_days
from fedwitness.encoding import DateColumn, Encoding, NumberColumn, TextColumn
from fedwitness.errors import InputError
from fedwitness.evidence.reading import Evidence
from fedwitness.settings import parse_settings
from fedwitness.settings.task import DataSettings

COUNT = 240
MEASURED, NOISE = np.random.default_rng(0).normal(size=(2, COUNT))
HIGH = (MEASURED > 0).astype(int)
DAYS = [date(2023, 1, 1) + timedelta(int(days)) for days in 100 * MEASURED]


@pytest.fixture
def save(tmp_path):
    def write(columns, name="table.csv"):
        columns = {"noise": NOISE, "outcome": HIGH} | columns
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
        return tmp_path / name

    return write


def load(path, **settings):
    return load_dataset(DataSettings(path=path, label="outcome", **settings))


def at_site(path, server):
    return load_local(path, server.input_shape, server.classes, server.encoding)


def cycled(*values):
    return [values[at % len(values)] for at in range(COUNT)]


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("Body mass index", str),
        ("lipid", str),
        ("weight", "{} kg".format),
        ("area", "{}m²".format),
        ("fever", "{} °C".format),
        ("fee", "€ {}".format),
    ],
)
def test_a_measurement_is_a_number_whatever_its_name_or_unit(save, name, spell):
    values = 25 + 4 * MEASURED
    server = load(save({name: map(spell, values)}))
    site = at_site(save({name: values}), server)
    at = 2 * [column.name for column in server.encoding.columns].index(name)
    assert np.allclose(site.x_train[:, at], (values - values.mean()) / values.std(), atol=1e-4)


@pytest.mark.parametrize("stray", ["154 lb", "70000"])
def test_a_second_unit_is_refused_with_its_line(save, stray):
    with pytest.raises(InputError, match=f"Line 2 .* '{stray}' .* in 'kg'"):
        load(save({"weight": [stray, *(f"{70 + each:.2f} kg" for each in MEASURED[1:])]}))


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%Y", "%B %d, %Y", "%Y-%m-%dT00:00:00Z"]
)
def test_a_site_may_spell_dates_in_its_own_way(save, form):
    server = load(path := save({"admitted": DAYS}))
    expected = at_site(path, server).x_train
    assert isinstance(server.encoding.columns[0], DateColumn)
    assert np.corrcoef(expected[:, 0], MEASURED)[0, 1] > 0.99
    assert at_site(save({"admitted": [day.strftime(form) for day in DAYS]}), server).x_train.equal(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("01/02/2023", "day or the month"), ("25/12/23", "which year"), ("soon", "holds dates")],
)
def test_a_doubtful_date_is_refused(save, text, cause):
    server = load(save({"admitted": DAYS}))
    with pytest.raises(InputError, match=f"Line 2 .*{cause}"):
        at_site(save({"admitted": cycled(text)}), server)


@given(st.datetimes(), st.sampled_from(["%Y-%m-%d %H:%M", "%d/%m/%Y %I:%M %p", "%d %B %Y %H:%M:00"]))
def test_a_date_reads_back(moment, form):
    moment = moment.replace(year=1900 + 4 * (moment.year % 50) + 4)
    days = (moment.date() - date(1970, 1, 1)).days + (moment.hour + moment.minute / 60) / 24
    assert as_days([moment.strftime(form).lower()], (*CLEAR, DAY_FIRST))[0] == pytest.approx(days, abs=1e-6)


@given(st.lists(st.text("0123456789-/:. tz+may", max_size=24), min_size=1, max_size=5))
def test_any_text_is_a_date_or_none(texts):
    days = as_days(texts, (*CLEAR, DAY_FIRST))
    assert len(days) == len(texts) and not np.isinf(days).any()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", [f"MRN{at // 5:05}" for at in range(COUNT)]),
        ("PatientId", [7000 + at // 5 for at in range(COUNT)]),
        ("who", [f"Person {at}" for at in range(COUNT)]),
        ("line", range(1, COUNT + 1)),
        ("rare test", ["71.25", *[""] * (COUNT - 1)]),
    ],
)
def test_identifiers_and_lone_values_are_no_features_and_stay_on_the_server(save, caplog, name, values):
    encoding = load(save({name: values})).encoding
    assert [column.name for column in encoding.columns] == ["noise"]
    assert encoding.ignored == (name,) and repr(name) in caplog.text


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("wer", [f"someone{chr(97 + at // 10)}" for at in range(COUNT)]),
        ("wer", cycled("Ann Lee", "Émile Zola", "OKAFOR, Chi")),
        ("wer", cycled("S01", "S02", "S03")),
        ("wer", cycled("a@example.org", "b@example.org")),
        ("surname", cycled("lee", "zola", "okafor")),
        ("Patient no.", cycled(4711, 4712, 9000)),
        ("pressure", [f"{100 + at}/{60 + at % 40}" for at in range(COUNT)]),
    ],
)
def test_a_column_that_is_not_plainly_a_category_needs_the_operators_word(save, name, values):
    with pytest.raises(InputError, match=f"not clear how to read(?s:.*){name!r}"):
        load(save({name: values}))
    assert load(save({name: values}), columns={name: "ignore"}).input_shape == (2,)


def test_only_the_approved_values_leave(save):
    path = save({"town": cycled("New York", "San Jose", "Los Angeles")})
    listed = load(path, columns={"TOWN": ["San Jose", "Reno"]}).encoding
    assert listed.columns[1].categories == ("reno", "san jose") and b"york" not in listed.as_bytes()
    for settings in ({"columns": {"town": "category"}}, {"text_columns": ["town"]}):
        assert load(path, **settings).encoding.columns[1].categories == (
            "los angeles",
            "new york",
            "san jose",
        )


def test_a_dash_beside_a_plus_is_a_category_even_at_a_site_without_a_plus(save):
    server = load(save({"protein": cycled("-", "+", "++", "")}))
    assert server.encoding.columns[1].categories == ("+", "++", "-")
    assert at_site(save({"protein": cycled("-")}), server).x_train[0, 2:].tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        (("+", "-"), ("+", "-")),
        (("-1", "+1.0"), ("-1", "1")),
        (("2019", "2020"), ("2019", "2020")),
        (("0", "1.0"), ()),
    ],
)
def test_labels_give_the_tables_own_classes_at_the_server_and_at_a_site_with_one(save, written, classes):
    server = load(save({"outcome": cycled(*written)}))
    assert (server.encoding.classes, server.classes) == (classes, 2)
    assert len(server.y_train) + len(server.y_test) == COUNT
    for number, label in enumerate(written):
        assert at_site(save({"outcome": cycled(label)}), server).y_train.tolist() == [number] * COUNT


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([*HIGH[1:], HIGH.sum()], "Line 241 .* row of totals"),
        (cycled("ill", "well", "ill", "ill."), r"Line 5 .* 'ill\.' .* another spelling of 'ill'"),
        (cycled("flu", "cold", "-"), "Line 4 .* '-' .* may be a class"),
        ((5000 + 900 * MEASURED).astype(int), "seems to hold measurements"),
        (cycled(*range(20, 60)), "seems to hold measurements"),
        (MEASURED, "seems to hold measurements"),
        (cycled("ill"), "only the class"),
    ],
)
def test_doubtful_labels_are_refused_with_the_cause_until_they_are_approved(save, labels, cause):
    with pytest.raises(InputError, match=cause):
        load(path := save({"outcome": labels}))
    approved = load(path, columns={"outcome": "category"})
    assert len({*approved.y_train.tolist(), *approved.y_test.tolist()}) == len(set(labels))


def test_a_label_outside_the_listed_classes_is_refused(save):
    with pytest.raises(InputError, match=r"Line 4 .* not among its classes"):
        load(save({"outcome": cycled("NA", "EU", "APAC")}), columns={"outcome": ["na", "eu"]})
    assert load(save({"outcome": cycled("NA", "EU")}), columns={"outcome": ["na", "eu"]}).classes == 2


def table_settings(path, **tables):
    task = {"model": {"name": "mlp"}, "data": {"path": path, "label": "outcome"}}
    return parse_settings(task | {"simulation": {"backend": "inline"}} | tables)


def test_the_defaults_learn_a_small_table(save, tmp_path):
    path = save({"level": MEASURED, "outcome": (MEASURED > 0.6).astype(int)})
    run = fedwitness.simulate(table_settings(path, rounds=2), tmp_path / "run")
    assert Evidence.open(run).checkpoints[-1].accuracy > 0.9 > 0.8 > (MEASURED <= 0.6).mean()


@pytest.mark.parametrize(
    ("training", "pace"),
    [({}, (50, 0.03)), ({"proximal_mu": 1}, (50, 0.03)), ({"epochs": 2}, (None, 0.01))],
)
def test_the_defaults_for_tables_yield_to_a_chosen_pace(training, pace):
    found = table_settings("table.csv", training=training).training
    assert (found.steps, found.lr, found.proximal_mu) == (*pace, training.get("proximal_mu", 0))


def test_a_run_goes_on_with_the_columns_and_the_training_that_it_started_with(save, tmp_path):
    path = save({"Body mass index": MEASURED, "who": cycled("Ann Lee", "Bo Chen")})
    columns = NumberColumn(name="noise", mean=0, scale=1), TextColumn(name="who", categories=("ann lee",))
    then = Encoding(format=1, label="outcome", columns=columns, ignored=("Body mass index",))
    first = table_settings(path, rounds=1, clients={"count": 2}, training={"epochs": 1})
    run = fedwitness.simulate(first, tmp_path / "run", dataset=load_dataset(first.data, then))
    fedwitness.simulate(table_settings(path, rounds=2, clients={"count": 2}), run, resume=True)
    assert Evidence.open(run).checkpoints[-1].round == 2
    assert json.loads((run / "encoding.json").read_text())["format"] == 1
