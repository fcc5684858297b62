"""How the command line ends when something is wrong."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from robustnets.errors import InputError


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turn what is not a bug of ours into a short message and an exit status."""
    try:
        yield
    except InputError as error:
        print(f"robustnets: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(128 + 13) from None
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"robustnets: {place}{error.strerror or error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("robustnets: interrupted. Finished steps are kept; the same command goes on from here", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None
