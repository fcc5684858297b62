"""Progress bars with time left, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Advance = Callable[[float, str], None]
"""Called with the share of the work done, in [0, 1], and a few words on where it stands."""


@contextmanager
def progress_bar(title: str, *, show: bool = True) -> Iterator[Advance]:
    """A bar that goes when the block ends. Pipes and log files get none."""
    console = Console(stderr=True)
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not (show and (console.is_terminal or console.is_jupyter)),
    ) as bar:
        task = bar.add_task(title, total=1, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)
