"""`python -m benchmarks NAME [OPTION...]` runs one module of this package."""

import argparse
import importlib

BENCHMARKS = ("allocator", "plan")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", choices=BENCHMARKS)
parser.add_argument("options", nargs=argparse.REMAINDER, help="see NAME --help")
arguments = parser.parse_args()
importlib.import_module(f"benchmarks.{arguments.name}").main(arguments.options)
