"""Progress bars and warnings. Work that is cut into parts shows one bar, not one per part."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 2.0  # Work shorter than this shows no bar.
LONG_SECONDS = 600.0  # Work expected to be longer says so before it starts.

Update = Callable[[int], Any]
_outer: ContextVar[Update | None] = ContextVar("outer", default=None)
_shown: ContextVar[Any] = ContextVar("shown", default=None)
_held: ContextVar[list[Warning] | None] = ContextVar("held", default=None)


@contextlib.contextmanager
def bar(
    total: int | None, unit: str = "pair", name: str | None = None, delay: float = QUIET_SECONDS
) -> Iterator[Update]:
    """Gives a function that advances a new bar, or the one that `redirect` has named."""
    if outer := _outer.get():
        yield outer
        return
    with tqdm(None, name, total, unit=unit, unit_scale=bool(total), delay=delay) as shown:
        token = _shown.set(shown if unit == "pair" else None)
        try:
            yield shown.update
        finally:
            _shown.reset(token)


def expect(seconds_per_pair: float) -> None:
    """Shows a long job's bar at once, with a rough time, before there is a rate to measure."""
    shown = _shown.get()
    if shown is None or shown.disable or shown.n:
        return
    if (seconds := shown.total * seconds_per_pair) > LONG_SECONDS:
        rough = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
        shown.set_description(f"Roughly {rough}")


@contextlib.contextmanager
def redirect(update: Update) -> Iterator[None]:
    """Sends the progress of inner work to `update`."""
    token = _outer.set(update)
    try:
        yield
    finally:
        _outer.reset(token)


def warn(caution: Warning, stacklevel: int = 1) -> None:
    """`warnings.warn`, unless `quietly` is holding warnings back."""
    if (held := _held.get()) is None:
        warnings.warn(caution, stacklevel=stacklevel + 1)
    else:
        held.append(caution)


def quietly(work: Callable[[Any], Any], part: Any) -> tuple[Any, list[Warning]]:
    """`work(part)` with no bar, and what it would warn of. Unlike `catch_warnings`, thread-safe."""
    held: list[Warning] = []
    token = _held.set(held)
    try:
        with redirect(lambda _: None):
            return work(part), held
    finally:
        _held.reset(token)


def by_rows(work: Callable[[slice], Any], n: int, m: int, step: int) -> list[Any]:
    """Calls `work` on slices of the rows of an n x m matrix, `step` at a time."""
    step, results, left = max(1, step), [], 0
    with bar(n * m) as update:

        def advance(pairs: int) -> None:  # A sum of kernels reports each pair more than once.
            nonlocal left
            update(min(pairs, left))
            left -= min(pairs, left)

        for start in range(0, max(n, 1), step):
            left = min(step, n - start) * m
            with redirect(advance):
                results.append(work(slice(start, start + step)))
            advance(left)
    return results
