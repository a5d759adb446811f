"""Entry point of `python examples/hstu`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        # Run as a folder, Python searches inside the package rather than beside it.
        sys.path[0] = str(Path(__file__).resolve().parent.parent)

    from hstu.cli import main

    # An id may have letters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
