"""Reports that show as a table, in a terminal and in a notebook."""

import abc
import html
from collections.abc import Sequence


class Table(abc.ABC):
    @abc.abstractmethod
    def cells(self) -> Sequence[Sequence[str]]:
        """The header, then the rows."""

    def __repr__(self) -> str:
        rows = self.cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)
            return f"<tr>{''.join(cells)}</tr>"

        header, *rows = self.cells()
        return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"
