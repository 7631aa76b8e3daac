"""The options of `trace` for a suspect that is read through its predictions or its text."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedwitness.errors import InputError

_option = partial(typer.Option, rich_help_panel="Tracing by queries")
_for_text = partial(typer.Option, rich_help_panel="Tracing from text")

BlackBox = Annotated[
    bool, _option("--black-box", help="Read files through their predictions too, as for a distilled model.")
]
Queries = Annotated[
    int,
    _option(help="The most inputs to send to each suspect: 32 to 100,000. For bare labels, give about 5000."),
]
Inputs = Annotated[
    Path | None,
    _option(
        metavar="FILE",
        help="Ordinary inputs to ask about: an .npz file, images or a table. Implies --black-box.",
    ),
]
BatchSize = Annotated[int, _option(help="Images in one request.")]
Timeout = Annotated[
    float,
    _option(
        metavar="SECONDS", help="The longest that one request may take. A reply may have at most 16 MiB."
    ),
]
Retries = Annotated[
    int,
    _option(
        help="Further attempts with the same request, at most 10, after a time-out, a lost connection, or "
        "status 408, 429, 500, 502, 503 or 504."
    ),
]
TokenEnv = Annotated[
    str | None,
    _option(
        metavar="NAME",
        help="The environment variable that holds a bearer token. The token is never printed, and goes only "
        "over https or to loopback.",
    ),
]
TokenHeader = Annotated[
    str | None,
    _option(
        metavar="NAME", help="Send the token as it is in this header, such as api-key, not as a bearer's."
    ),
]
Headers = Annotated[
    list[str] | None,
    _option(
        "--header",
        metavar="'NAME: VALUE'",
        help="A further header for every request. Repeat for several. For a secret, use --token-header.",
    ),
]
CaFile = Annotated[
    Path | None, _option(metavar="FILE.pem", help="Certificates to trust instead of the system's.")
]
InputRange = Annotated[
    str | None,
    _option(
        metavar="BLACK,WHITE",
        help="Pixel values for an endpoint that takes floats, such as 0,255. Default: watermark.input_range.",
    ),
]
OutputName = Annotated[
    str | None,
    _option(metavar="NAME", help="The endpoint's output to read. Default: scores, or else labels."),
]

Text = Annotated[
    bool,
    _for_text(
        "--text", help="The suspects are transcripts (.jsonl), or servers of OpenAI's API, such as URL/v1."
    ),
]
ServedModel = Annotated[
    str | None, _for_text(metavar="NAME", help="The name under which the server has the model.")
]
Prompts = Annotated[
    Path | None,
    _for_text(
        metavar="FILE",
        help="Ordinary prompts to send, in order: one a line, or a .jsonl file with `prompt` or `messages`.",
    ),
]
Transcript = Annotated[
    Path | None,
    _for_text(
        metavar="FILE.jsonl",
        help="Takes every exchange with the server, and is resumed if it is there. Default: a file in this "
        "folder, named after the address and the model.",
    ),
]
Tokenizer = Annotated[
    str | None,
    _for_text(
        metavar="NAME",
        help="The base model's folder, or its name on the Hugging Face hub. Default: the name that the run "
        "recorded, if that model is on this machine.",
    ),
]
Tokens = Annotated[
    int | None,
    _for_text(
        help="The budget of reply tokens, up to 250,000. Reading stops sooner once the verdict is safe. "
        "Default: 20,000 for a server, and all of a transcript."
    ),
]
ReplyTokens = Annotated[int, _for_text(help="The most tokens to ask for in one reply.")]
Parallel = Annotated[int, _for_text(help="How many prompts to send at once, up to 64.")]
Logprobs = Annotated[
    bool,
    _for_text(
        "--logprobs", help="Ask for log-probabilities too. Fewer tokens then do, but the requests stand out."
    ),
]


def headers_in(lines: list[str] | None) -> dict[str, str]:
    """Parse each `--header` into its name and value."""
    return {name.strip(): value for name, _, value in (line.partition(":") for line in lines or ())}


def black_and_white(text: str | None) -> tuple[float, float] | None:
    """Parse `--input-range` into its two ends."""
    if text is None:
        return None
    try:
        black, white = map(float, text.split(","))
    except ValueError:
        raise InputError(f'--input-range must be two numbers, such as 0,255, not "{text}".') from None
    return black, white
