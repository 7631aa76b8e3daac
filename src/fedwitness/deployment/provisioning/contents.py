"""What all of a federation's kits share."""

import logging
from typing import Any

import tomlkit

from fedwitness.deployment.common.kit import APP_CODE, MODEL_CODE
from fedwitness.deployment.common.task import Task
from fedwitness.encoding import ENCODING, listed
from fedwitness.errors import InputError
from fedwitness.evidence.model_code import model_code
from fedwitness.exclusions import PROJECT, ignored
from fedwitness.flower.app_folder import AppFolder
from fedwitness.settings import Settings
from fedwitness.settings.app import AppSettings

Contents = tuple[dict[str, Any], dict[str, bytes]]  # the members of the description, and the files

logger = logging.getLogger(__name__)


def kit_contents(settings: Settings) -> Contents:
    """Collect the description and the files that every kit gets."""
    if settings.app:
        return _of_app(settings.app)
    task = Task.of_server(settings)
    model = settings.model.model_dump(mode="json", exclude={"folder", "weights"}, exclude_none=True)
    about = {"model": model, "input_shape": task.input_shape, "classes": task.classes}
    code = model_code(settings.model)
    if private := ignored(settings.model.folder, [name.removeprefix(f"{MODEL_CODE}/") for name in code]):
        raise InputError(
            f"The model's code needs {listed(sorted(private))}, which .gitignore keeps private, and every "
            "kit would hold it. Do without that file, or take it out of .gitignore."
        )
    return about, code | {ENCODING: task.encoding.as_bytes()}


def _of_app(settings: AppSettings) -> Contents:
    app = AppFolder.open(settings.path)
    app.run_config(settings.config)  # a mistake shows here, and not after the kits have left
    sent, kept = app.contents(settings.include)
    module = app.components["clientapp"].partition(":")[0].replace(".", "/")
    if not {f"{module}.py", f"{module}/__init__.py"} & set(sent):
        raise InputError(
            f"{app.folder} has no {module}.py, which its pyproject.toml names as the clientapp, "
            "or .gitignore, fab-include or fab-exclude keeps it back."
        )
    if kept:
        logger.warning(
            "Kits do not get %s. If sites need any of those, add its name to app.include.",
            listed(kept),
        )
    files = app.read(sent)
    project: Any = tomlkit.parse(files[PROJECT].decode("utf-8-sig"))
    if "federations" in project["tool"]["flwr"]:  # the operator's own addresses, which Flower removes too
        del project["tool"]["flwr"]["federations"]
        files[PROJECT] = tomlkit.dumps(project).encode()
    return {"format": 2, "app": sent}, {f"{APP_CODE}/{name}": each for name, each in files.items()}
