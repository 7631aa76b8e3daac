"""Run one of the two apps with four simulated sites: python run.py message OUT"""

import argparse
import importlib
from pathlib import Path

from fedwitness import run_apps
from fedwitness.data import DEMO_DATA

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("api", choices=["message", "classic"])
parser.add_argument("out", type=Path, help="a new folder for the run and the sites' checkpoints")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--backend", choices=["ray", "inline"], default="ray")
options = parser.parse_args()

options.out.mkdir(parents=True, exist_ok=True)
run_apps(
    importlib.import_module(f"{options.api}_server").app,
    importlib.import_module(f"{options.api}_client").app,
    count=4,
    simulation={"backend": options.backend},
    run_config={"data": str(DEMO_DATA), "out": str(options.out.resolve()), "rounds": options.rounds},
)
print(f"Now try: fedwitness trace {options.out}/site-2.pt --run {options.out}/run")
