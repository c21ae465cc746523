"""Progress bars for terminals and notebooks."""

import sys
from collections.abc import Iterable

from tqdm import tqdm

_DELAY_SECONDS = 1


def show_progress[Item](
    items: Iterable[Item], description: str, unit: str, total: int | None = None, *, enabled: bool = True
) -> Iterable[Item]:
    """`items`, with a bar on standard error once they have taken a second. A redirected stream gets no bar."""
    is_notebook = "ipykernel" in sys.modules  # Its standard error is displayed, but is not a terminal.
    disable = True if not enabled else False if is_notebook else None
    return tqdm(items, description, total, leave=False, unit=unit, disable=disable, delay=_DELAY_SECONDS)
