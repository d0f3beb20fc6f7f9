"""The command line: `python -m bridge doctor`."""

import argparse
import sys

from .workbench.doctor import doctor


def main() -> int:
    """Run the command that the arguments name, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m bridge")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the driver, torch, CuPy and NVRTC, and run a kernel")
    parser.parse_args()
    return doctor()


if __name__ == "__main__":
    sys.exit(main())
