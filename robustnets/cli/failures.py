"""How the command line ends when something is wrong."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robustnets.errors import InputError


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turn what is not a bug of ours into a short message and an exit status, and our warnings into one line."""
    usual = warnings.formatwarning

    def plain(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
    ) -> str:
        is_ours = category is UserWarning and Path(filename).is_relative_to(Path(__file__).parents[1])
        return f"robustnets: warning: {message}\n" if is_ours else usual(message, category, filename, lineno, line)

    warnings.formatwarning = plain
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
    finally:
        warnings.formatwarning = usual
