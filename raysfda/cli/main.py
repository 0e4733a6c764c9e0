"""The entry point: logging, signals and the exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from raysfda.cli.parser import make_parser
from raysfda.errors import InputError, RunError


def _configure_logging() -> None:
    logger = logging.getLogger("raysfda")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.propagate = False
    logger.setLevel(logging.DEBUG if os.environ.get("RAYSFDA_DEBUG") else logging.INFO)


def _print_error(message: object) -> None:
    print(f"raysfda: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = vars(make_parser().parse_args(argv))
        _configure_logging()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` then acts like Ctrl-C.
        sys.path.append(os.getcwd())  # For a user's own method or score. It is last, so it shadows nothing.
        from raysfda.cli.commands import execute_command

        return execute_command(arguments)
    except InputError as error:
        _print_error(error)
        return 2
    except (RunError, OSError) as error:
        if os.environ.get("RAYSFDA_DEBUG"):
            raise
        _print_error(error)
        return 1
    except KeyboardInterrupt:
        _print_error("Interrupted. The same command resumes a run.")
        return 1
