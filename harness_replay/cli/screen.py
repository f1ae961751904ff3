"""Laying lines and tables out. A terminal gets colour and wrapping; a pipe gets whole lines."""

import sys
from collections.abc import Sequence

from harness_replay.cli.common import inert
from harness_replay.cli.lines import Line

LABEL_CELLS = 11
# Sub-agents deeper than this are indented no further.
MAX_DEPTH = 6
_MIN_TEXT_CELLS = 20


def _rows(text: str) -> list[str]:
    return [inert(row.expandtabs(4)) for row in text.replace("\r\n", "\n").split("\n")]


class Screen:
    """Everything goes to rich as `Text`, in which markup means nothing."""

    def __init__(self, seq_cells: int = 0) -> None:
        """With `seq_cells`, a column of that width on the left holds seqs."""
        # Imported late: `replay` and `--json` start without rich.
        from rich.console import Console
        from rich.text import Text

        self._text = Text
        self._console = Console(highlight=False, soft_wrap=True)
        self._terminal = self._console.is_terminal
        self._mid_line = False
        self._blank = True
        self._seq_cells = seq_cells

    def gap(self) -> None:
        self.end_stream()
        if not self._blank:
            self._put()
            self._blank = True

    def heading(self, title: str, details: str = "", depth: int = 0, style: str = "bold") -> None:
        self.end_stream()
        details = f"  {inert(details)}" if details else ""
        self._put(
            (self._seq(None) + _margin(depth), "dim"), (inert(title), style), (details, "dim")
        )

    def line(self, line: Line, depth: int = 0, seq: int | None = None) -> None:
        self.end_stream()
        margin, label = self._seq(seq) + _margin(depth), line.label
        rows = _rows(line.text.rstrip())
        if self._terminal:
            cells = max(self._console.width - len(margin) - LABEL_CELLS, _MIN_TEXT_CELLS)
            rows = [
                part.plain for row in rows for part in self._text(row).wrap(self._console, cells)
            ]
        for row in rows:
            self._put(
                (margin, "dim"),
                (label.ljust(LABEL_CELLS) if row else label, line.style),
                (row.rstrip(), "dim" if line.style == "dim" else ""),
            )
            margin, label = self._seq(None) + _margin(depth), ""

    def stream(self, line: Line, depth: int, *, goes_on: bool) -> None:
        """Print text as it arrives, leaving its line open."""
        margin = _margin(depth)
        if not (goes_on and self._mid_line):
            self.end_stream()
            self._put((margin, "dim"), (line.label.ljust(LABEL_CELLS), line.style), end="")
        text = f"\n{margin}{'':{LABEL_CELLS}}".join(_rows(line.text))
        self._put((text, "dim" if line.style == "dim" else ""), end="")
        self._mid_line = True

    def end_stream(self) -> None:
        if self._mid_line:
            self._mid_line = False
            self._put()

    def table(self, header: Sequence[str], rows: Sequence[Sequence[tuple[str, str]]]) -> None:
        """Cells are text and style. None is ever cut or folded: people copy ids from here."""
        table = [[(title, "bold") for title in header]]
        table += [[(inert(text), style) for text, style in row] for row in rows]
        widths = [
            max(self._text(text).cell_len for text, _ in column)
            for column in zip(*table, strict=True)
        ]
        for row in table:
            padded = [
                (text + " " * (width + 2 - self._text(text).cell_len), style)
                for (text, style), width in zip(row[:-1], widths, strict=False)
            ]
            self._put(*padded, row[-1])

    def _seq(self, seq: int | None) -> str:
        return f"{seq or '':>{self._seq_cells}}  " if self._seq_cells else ""

    def _put(self, *parts: tuple[str, str], end: str = "\n") -> None:
        self._blank = False
        if self._terminal:
            self._console.print(self._text.assemble(*parts), end=end)
        else:
            sys.stdout.write("".join(text for text, _ in parts) + end)


def _margin(depth: int) -> str:
    return "  │ " * min(depth, MAX_DEPTH)
