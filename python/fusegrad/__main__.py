"""`python -m fusegrad info` and `python -m fusegrad bench`."""

import argparse
import sys

from . import _info, bench


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusegrad")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show what was built and what will run here")
    bench.add_arguments(commands.add_parser("bench", help="time the operators beside their peers"))
    arguments = parser.parse_args()
    if arguments.command == "bench":
        return bench.run(arguments)
    print(_info.describe())
    return 0


if __name__ == "__main__":
    sys.exit(main())
