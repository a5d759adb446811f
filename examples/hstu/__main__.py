"""Entry point of `python examples/hstu`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        # Run as a folder, Python searches inside the package rather than beside it.
        sys.path[0] = str(Path(__file__).resolve().parent.parent)

    from hstu.cli import main

    sys.exit(main())
