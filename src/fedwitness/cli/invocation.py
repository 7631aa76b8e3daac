"""The command that is running, spelt out so that someone else can run it again."""

from collections.abc import Collection

import typer


def command_words(context: typer.Context, without: Collection[str] = ()) -> list[str]:
    """Spell out the running command, less options at their defaults and the parameters in `without`."""
    arguments, options = [], []
    for parameter in context.command.params:
        value = context.params[str(parameter.name)]
        if parameter.name in without or value is None or value == parameter.default:
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            if parameter.param_type_name == "argument":
                arguments.append(str(each))
            elif isinstance(each, bool):
                options.append((parameter.opts if each else parameter.secondary_opts)[0])
            else:
                options += [parameter.opts[0], str(each)]
    looks_like_an_option = any(argument.startswith("-") for argument in arguments)
    words = [*options, "--", *arguments] if looks_like_an_option else [*arguments, *options]
    return [*context.command_path.split(), *words]
