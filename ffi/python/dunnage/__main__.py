"""Becomes the `dunnage` command of the installed tree."""

import os
import signal
import sys

from ._library import COMMAND


def main() -> None:
    # Python ignores these, and `dunnage run` would pass that on to its program.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(COMMAND, [str(COMMAND), *sys.argv[1:]])


if __name__ == "__main__":
    main()
