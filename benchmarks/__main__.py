"""`python -m benchmarks NAME [OPTION...]` runs one module of this package."""

import argparse
import importlib
import os
from pathlib import Path

os.environ.setdefault("RAY_USE_UVLOOP", "0")  # only the tests' extra installs it

names = [p.stem for p in Path(__file__).parent.glob("*.py") if "\ndef main(" in p.read_text()]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", choices=sorted(names))
parser.add_argument("options", nargs=argparse.REMAINDER, help="see NAME --help")
arguments = parser.parse_args()
importlib.import_module(f"benchmarks.{arguments.name}").main(arguments.options)
