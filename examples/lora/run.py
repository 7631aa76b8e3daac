"""Tune a language model with three simulated sites: python run.py OUT"""

import argparse
from pathlib import Path

import client
import server

from fedwitness import run_apps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a new folder for the run and the sites' adapters")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--backend", choices=["ray", "inline"], default="inline")
options = parser.parse_args()

options.out.mkdir(parents=True, exist_ok=True)
run_apps(
    server.app,
    client.app,
    count=3,
    simulation={"backend": options.backend},
    run_config={"model": options.model, "out": str(options.out.resolve()), "rounds": options.rounds},
)
print(f"Now try: fedwitness trace {options.out}/site-2 --run {options.out}/run")
