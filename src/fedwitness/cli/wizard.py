"""The questions of `fedwitness init`. A flag and a typed answer are read and checked in the same way."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import typer

from fedwitness.cli import threats
from fedwitness.cli.threats import THREATS, Cover
from fedwitness.errors import InputError
from fedwitness.reports.terminal import progress
from fedwitness.settings import parse_settings
from fedwitness.settings.aggregation import RULES
from fedwitness.settings.starter import as_tables
from fedwitness.settings.task import COLUMN_KINDS, TABLE_TRAINING, ModelSettings

if TYPE_CHECKING:
    from fedwitness.cli.column_choices import ColumnChoices
    from fedwitness.data.survey import Reading

MODES = ("simulation", "deployment")
PARTITIONS = ("iid", "dirichlet", "classes")
MODELS = get_args(get_args(ModelSettings.model_fields["name"].annotation)[0])
SAMPLE = "fashion-mnist-sample"
NONE = "none"
AUTO = "auto"

Choices = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """One question, with the flag that answers it and the reader of its answer."""

    flag: str
    text: str
    default: object
    read: Callable[[str], Choices]


@dataclass
class Wizard:
    """Gathers a configuration's choices from flags or typed answers."""

    folder: Path  # of the configuration
    given_columns: Mapping[str, str] = field(default_factory=dict)  # by --column
    choices: Choices = field(default_factory=dict)
    deployed: bool = False
    threat: str = NONE
    attackers: int = 0
    cover: Cover | None = None
    chosen: set[str] = field(default_factory=set)  # the settings that were not left at their defaults
    columns: "ColumnChoices | None" = None

    def ask(self) -> None:
        """Put each question until its answer can be used."""
        # Piped answers go by their order, which must not depend on what a table holds.
        for question in self._questions(about_columns=sys.stdin.isatty()):
            while True:
                try:
                    answer = typer.prompt(question.text, str(question.default), type=str, err=True)
                except typer.Abort:
                    raise InputError(
                        "Nothing was written. Flags, or --defaults, skip the questions."
                    ) from None
                try:
                    self._take(question, answer, "That", is_chosen=answer != str(question.default))
                    break
                except InputError as error:
                    progress(str(error))

    def fill(self, flags: Mapping[str, str]) -> None:
        """Answer the questions from flags, and the rest with their defaults."""
        unused = ({"threat": "anything"} if "attackers" in flags else {}) | dict(flags)
        for question in self._questions(about_columns=False):
            answer = unused.pop(question.flag, str(question.default))
            self._take(question, answer, f"--{question.flag}", is_chosen=question.flag in flags)
        if unused:
            raise InputError(f"--{next(iter(unused))} does not apply with this --mode, --data and --threat.")

    def _take(self, question: Question, answer: str, source: str, is_chosen: bool) -> None:
        try:
            added = question.read(answer.strip())
        except ValueError as error:
            raise InputError(f"{source} cannot be used: {error}.") from None
        parse_settings(as_tables(self.choices | added), source=source)
        self.choices |= added
        self.chosen |= added.keys() if is_chosen else set()
        if "training.steps" in added:
            self.choices.pop("training.epochs", None)

    def _questions(self, about_columns: bool) -> Iterator[Question]:
        """Each depends on the answers so far."""
        usual = parse_settings({})
        yield Question(
            "mode", "A simulation on this machine, or a deployment across machines", MODES[0], self._mode
        )
        if self.deployed:
            yield Question(
                "data", "The server's test data (a path, a data set's name, or none)", NONE, self._data
            )
            if not self.choices:
                yield Question("input-shape", "Channels, height and width of an example", "1,28,28", _shape)
                yield Question("classes", "Classes (their number, or their names with commas)", 10, _classes)
        else:
            yield Question("data", "Data (a path, or a data set's name)", SAMPLE, self._data)
            text = f"Sharing it out ({', '.join(PARTITIONS)})"
            yield Question("partition", text, PARTITIONS[0], _one_of("data.partition", PARTITIONS))
        is_table = self.choices.get("data.path", "").lower().endswith((".csv", ".tsv"))
        if is_table:
            yield Question("label", "The column to predict", "label", self._label)
        elif self.given_columns:
            raise InputError("--column is for a .csv or .tsv file as --data.")
        yield Question("clients", "Clients", usual.clients.count, _whole("clients.count"))
        yield Question(
            "model",
            f"Model ({', '.join(MODELS)}, or module:function)",
            "mlp" if is_table else MODELS[0],
            self._model,
        )
        yield Question("rounds", "Rounds", usual.rounds, _whole("rounds"))
        if is_table:
            text = f"Epochs a round (or auto, for {TABLE_TRAINING['steps']} batches however many the rows)"
            yield Question("epochs", text, AUTO, _table_epochs)
        else:
            yield Question("epochs", "Epochs a round", usual.training.epochs, _whole("training.epochs"))
        yield Question("batch-size", "Batch size", usual.training.batch_size, _whole("training.batch_size"))
        rate = TABLE_TRAINING["lr"] if is_table else usual.training.lr
        yield Question("lr", "Learning rate", rate, lambda text: {"training.lr": _number(text)})
        yield Question(
            "rule", f"Aggregation ({', '.join(RULES)})", RULES[0], _one_of("aggregation.rule", RULES)
        )
        yield Question("epsilon", "Differential privacy (an epsilon, or none)", NONE, _epsilon)
        if is_table:  # after the privacy, which decides the rows that may be looked at
            yield from self._column_questions(about_columns)
        text = (
            "Certify predictions against malicious clients? none; one-round: a backdoor in one round, with a "
            "linear model; anything: whatever they do, in every round, with a vote of groups"
        )
        yield Question("threat", text, NONE, self._threat)
        if self.threat != NONE:
            yield Question("attackers", "How many clients may be malicious", 1, self._attackers)

    def _label(self, answer: str) -> Choices:
        from fedwitness.data.tables import read_cells  # brings in pandas and torch

        if not answer:
            raise ValueError("name a column")
        read_cells((self.folder / self.choices["data.path"]).resolve(), [answer], answer)
        return {"data.label": answer, "data.columns": dict(self.given_columns)}

    def _column_questions(self, asking: bool) -> Iterator[Question]:
        from fedwitness.cli.column_choices import ColumnChoices

        data = parse_settings(as_tables(self.choices), self.folder).data
        assert data is not None
        self.columns = columns = ColumnChoices.of(data)
        self.choices["data.columns"] = columns.settings

        def settle(reading: "Reading", answer: str) -> Choices:
            columns.settle(reading, _pick(answer, COLUMN_KINDS))
            return {"data.columns": columns.settings}

        for reading in columns.unclear if asking else ():
            text = (
                f"The column {reading.name!r}: {reading.why}. As a category, it sends every site "
                f"{', '.join(map(repr, reading.values)) or 'nothing'}.\n"
                f"Read it as ({', '.join(COLUMN_KINDS)})"
            )
            yield Question("column", text, "ignore", partial(settle, reading))

    def _threat(self, answer: str) -> Choices:
        self.threat = _pick(answer, THREATS)
        if self.threat != NONE:
            self._cover(1)  # what no number of attackers can mend is refused here
        return {}

    def _attackers(self, answer: str) -> Choices:
        if not (attackers := _count(answer)):
            raise ValueError("give 1 or more, or no threat")
        cover, self.attackers = self._cover(attackers), attackers
        kept = self.chosen | ({"training.epochs"} if "training.steps" in self.choices else set())
        self.cover = replace(cover, advised={k: v for k, v in cover.advised.items() if k not in kept})
        if self.threat == "one-round":
            self.choices.pop("training.weight_decay", None)  # its rate is worked out for none
        return self.cover.advised | cover.needed

    def _cover(self, attackers: int) -> Cover:
        settings = parse_settings(as_tables(self.choices))
        if self.threat == "anything":
            return threats.anything(settings, attackers)
        cover = threats.one_round(settings, attackers, *self._inputs)
        needed = cover.needed | {"model.factory": None, "training.epochs": None}
        if clashes := [key for key in needed if key in self.chosen and self.choices[key] != needed[key]]:
            raise ValueError(f"one-round sets the model and its training, so leave out {', '.join(clashes)}")
        return cover

    @cached_property
    def _inputs(self) -> tuple[float, int]:
        """Their norm as `certify` will bound it, by the data or the pixels, and a linear model's weights."""
        settings = parse_settings(as_tables(self.choices), self.folder)
        shape, classes = settings.deployment.input_shape or (), settings.deployment.class_count or 0
        if settings.data:
            from fedwitness.data import as_inputs, load_dataset  # brings in torch

            data = load_dataset(settings.data)
            shape, classes = data.input_shape, data.classes
            if not self.deployed:
                norms = (as_inputs(x).flatten(1).norm(dim=1).max() for x in data.x_train.split(4096))
                return math.hypot(max(norms), 1), math.prod(shape) * classes
        if len(shape) != 3:
            raise ValueError("in a deployment, one-round needs images: other inputs have no known bound")
        return math.sqrt(math.prod(shape) + 1), math.prod(shape) * classes

    def _mode(self, answer: str) -> Choices:
        self.deployed = _pick(answer, MODES) == "deployment"
        return {}

    def _data(self, answer: str) -> Choices:
        if self.deployed and answer.lower() == NONE:
            return {}
        # A terminal quotes a path that is dragged into it.
        for text in (answer, answer.strip("'\"")):
            if text and (path := Path(os.path.expanduser(text))).exists():  # noqa: PTH111 (Path's can raise)
                return {"data.path": str(path) if path.is_absolute() else self._from_folder(path)}
        if answer != SAMPLE:
            from fedwitness.data.named import TORCHVISION  # brings in torch

            answer = re.sub(r"-(?=\d)", "", answer.lower())
            if answer not in (names := [SAMPLE, *TORCHVISION]):
                raise ValueError(f"no file or folder is there, and the known names are {', '.join(names)}")
        return {"data.name": answer}

    def _model(self, answer: str) -> Choices:
        if ":" not in answer:
            return {"model.name": _pick(answer, MODELS)}
        module, _, function = answer.rpartition(":")
        source = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
        if not module.endswith(".py"):
            folder = Path() if source.exists() else self.folder
        elif source.is_file():
            module, folder = source.stem, source.parent
        else:
            raise ValueError(f"there is no file {source}")
        place = self._from_folder(folder)
        return {"model.factory": f"{module}:{function}"} | ({} if place == "." else {"model.folder": place})

    def _from_folder(self, path: Path) -> str:
        return os.path.relpath(path.resolve(), self.folder.resolve())


def _pick(answer: str, options: tuple[str, ...]) -> str:
    if answer.lower() not in options:
        raise ValueError(f"choose one of {', '.join(options)}")
    return answer.lower()


def _one_of(key: str, options: tuple[str, ...]) -> Callable[[str], Choices]:
    return lambda answer: {key: _pick(answer, options)}


def _whole(key: str) -> Callable[[str], Choices]:
    return lambda answer: {key: _count(answer)}


def _table_epochs(answer: str) -> Choices:
    pace = (
        {"training.steps": TABLE_TRAINING["steps"]}
        if answer.lower() == AUTO
        else {"training.epochs": _count(answer)}
    )
    return pace | {"training.weight_decay": TABLE_TRAINING["weight_decay"]}


def _count(answer: str) -> int:
    if not re.fullmatch(r"\d{1,9}", answer):
        raise ValueError(f"{answer!r:.60} is not a whole number of at most 9 digits")
    return int(answer)


def _number(answer: str) -> float:
    try:
        return float(answer)
    except ValueError:
        raise ValueError(f"{answer!r:.60} is not a number such as 0.5") from None


def _shape(answer: str) -> Choices:
    return {"deployment.input_shape": list(map(_count, re.split(r"[,x\s]+", answer.lower().strip("[]() "))))}


def _classes(answer: str) -> Choices:
    return {"deployment.classes": [*map(str.strip, answer.split(","))] if "," in answer else _count(answer)}


def _epsilon(answer: str) -> Choices:
    return {} if answer.lower() == NONE else {"privacy.epsilon": _number(answer)}
