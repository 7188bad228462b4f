"""What was decided for a program, and why: as text, and as a page."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from egfuse.support.atomic import write_files
from egfuse.support.errors import Error

if TYPE_CHECKING:
    from egfuse.explanation.report import Report


@dataclass(frozen=True, repr=False)
class Explanation:
    _report: Report

    def __repr__(self) -> str:
        return self.text()

    def text(self, *, source: bool = False) -> str:
        from egfuse.explanation.text import text

        return text(self._report, source)

    def html(self) -> str:
        """One page, with no script, that loads nothing."""
        from egfuse.explanation.page import page

        return page(self._report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page."""
        try:
            write_files({Path(path): self.html().encode()})
        except OSError as error:
            raise Error(f"cannot save to {path}: {error.strerror}") from None

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style and the notebook's stay apart."""
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe sandbox title="egfuse plan" style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'
