"""Terminal output of the commands. User-supplied text is never parsed as markup."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text


def make_console() -> Console:
    """Return a console without markup, 200 columns wide instead of 80 if the output is piped."""
    terminal = Console(markup=False, highlight=False, emoji=False)
    return terminal if terminal.is_terminal else Console(markup=False, highlight=False, emoji=False, width=200)


def escape_control_characters(text: object) -> str:
    """Return `text` with control characters escaped, since a terminal would interpret them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def show_line(text: str) -> None:
    make_console().print(escape_control_characters(text), soft_wrap=True)


def show_table(title: str, rows: Sequence[dict[str, str]]) -> None:
    columns = (Column(Text(escape_control_characters(name)), overflow="fold") for name in rows[0])
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(value)) for value in row.values()))
    make_console().print(escape_control_characters(title), table)


def show_evaluation(result: dict[str, Any], env: str) -> None:
    success = "" if result["success"] is None else f"success {result['success']:.1%}, "
    scores = f"{success}return {result['return']:.3f} ± {result['return_std']:.3f}, length {result['length']:.1f}"
    unfinished = f"; {result['unfinished']} of them were stopped before they ended" if result.get("unfinished") else ""
    show_line(f"{result['episodes']} episodes of {env}: {scores}{unfinished}")


@contextmanager
def show_progress(total: int) -> Iterator[Any]:
    """Yield `update(completed, text)`, which draws a progress bar, or without a terminal prints every 10%."""
    console, printed_deciles = make_console(), set()
    columns = (BarColumn(20), TextColumn("{task.description}", markup=False), TimeRemainingColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as bar:
        task = bar.add_task("starting", total=total)

        def update(completed: int, text: str, total: int = total) -> None:
            bar.update(task, completed=completed, description=escape_control_characters(text), total=total)
            if not console.is_terminal and (decile := (10 * completed // total, total)) not in printed_deciles:
                printed_deciles.add(decile)
                console.print(escape_control_characters(text))

        yield update
