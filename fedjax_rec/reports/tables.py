"""A report is a table and some notes. This file writes one as text, HTML, CSV, Markdown and LaTeX.

A user's text stays text in each format: it is never read as markup or as a formula.
"""

import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

if TYPE_CHECKING:
    import matplotlib.figure

# A plain number, or a hyphen before letters, digits, _ and - alone, can call no function.
_HARMLESS = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|-[\w-]*")
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "ε": r"$\varepsilon$"}
_LATEX |= {"†": r"$\dagger$", "×": r"$\times$", "*": "{*}", "≤": r"$\le$", "≥": r"$\ge$"}
_LATEX |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))  # LaTeX has no other form of these
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}
Figure: TypeAlias = "matplotlib.figure.Figure"  # matplotlib is slow to import, so each `plot` imports it when called
TableAndNotes = tuple[pd.DataFrame, list[str]]


class Report:
    def heading(self) -> str:
        return ""

    def as_text(self) -> TableAndNotes:
        raise NotImplementedError

    def __repr__(self) -> str:
        text, notes = self.as_text()
        return "\n".join(filter(None, [self.heading(), text.to_string(index=False) if len(text) else "", *notes]))

    def _repr_html_(self) -> str:
        return as_html(self.heading(), *self.as_text())


def as_html(heading: str, text: pd.DataFrame, notes: list[str]) -> str:
    lines = "<br>".join(map(html.escape, notes))
    with pd.option_context("display.max_colwidth", None):
        table = text.to_html(index=False, border=0) if len(text) else ""
    return f"<p><b>{html.escape(heading)}</b></p>{table}<p>{lines}</p>"


def escaped(text: str) -> str:
    """With each control character but a tab or a line break as an escape, such as `\\x1b`."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def needs_guard(text: object) -> bool:
    """Whether a spreadsheet might run it, or it would read like the guarded form of such a text."""
    if not isinstance(text, str):
        return False
    bare = text.lstrip("'")
    return bare.startswith(tuple("=+-@\t\r")) and not _HARMLESS.fullmatch(bare)


def to_csv(frame: pd.DataFrame) -> str:
    """Text that `needs_guard` gets one more apostrophe in front, so no two texts become one."""

    def guarded(value: object) -> object:
        return f"'{value}" if needs_guard(value) else value

    # The csv module quotes a carriage return only if lines end in one.
    frame = frame.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(guarded))
    text = frame.rename(columns=guarded).to_csv(index=False, lineterminator="\r\n")
    return text if text.count("\r") > len(frame) + 1 else text.replace("\r\n", "\n")


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~]|\b_|_\b", r"\\\g<0>", escaped(" ".join(text.split())))


def latex_text(text: str) -> str:
    return "".join(map(_latex_letter, unicodedata.normalize("NFC", escaped(" ".join(text.split())))))


def _latex_letter(letter: str) -> str:
    """What pdflatex can set with no package. A letter that it lacks becomes its code point."""
    if letter in _LATEX:
        return _LATEX[letter]
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(letter, "")):
        name = greek[2].replace("LAMDA", "LAMBDA")
        return f"$\\{name.lower() if greek[1] == 'SMALL' else name.capitalize()}$"
    accented = re.fullmatch("[a-zA-Z][\u0300-\u0303\u0308]", unicodedata.normalize("NFD", letter))
    if letter.isascii() or (accented and letter <= "ÿ") or letter in "çÇåÅøØæÆßłŁšŠčČžŽřŘ–—’‘“”…":
        return letter
    return f"{{[}}U+{ord(letter):04X}]"


def _cells(frame: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    return [[escape(str(cell)) for cell in row] for row in (frame.columns, *frame.itertuples(index=False))]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], paragraphs: Iterable[str]) -> str:
    """From cells that are Markdown already, and paragraphs of plain text."""
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n\n".join(["\n".join(lines), *map(markdown_text, paragraphs)]) + "\n"


def latex_table(header: Sequence[str], rows: Iterable[Sequence[str]], notes: list[str], above: str = "") -> str:
    """From cells that are LaTeX already, with the notes as its caption. `above` is a first line of headings."""
    lines = [
        r"% \usepackage{booktabs,graphicx}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(' '.join(notes))}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(header)}}}",
        r"\toprule",
        above + latex_row(header),
        r"\midrule",
        *map(latex_row, rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def to_markdown(frame: pd.DataFrame, notes: list[str]) -> str:
    header, *rows = _cells(frame, markdown_text)
    return markdown_table(header, rows, notes)


def to_latex(frame: pd.DataFrame, notes: list[str]) -> str:
    header, *rows = _cells(frame, latex_text)
    return latex_table(header, rows, notes)
