"""Tables as CSV, Markdown and LaTeX. Users' text stays text in each."""

import re
from collections.abc import Callable, Iterable, Sequence

import pandas as pd

# A plain number, or a hyphen before letters, digits, _ and - alone, can call no function.
_HARMLESS = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|-[\w-]*")
_GREEK = "alpha beta gamma delta eta lambda mu nu rho sigma"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "ε": r"$\varepsilon$"}
_LATEX |= {"†": r"$\dagger$", "×": r"$\times$", "*": "{*}", "≤": r"$\le$", "≥": r"$\ge$"}
_LATEX |= {c: f"$\\{name}$" for c, name in zip("αβγδηλμνρσ", _GREEK.split(), strict=True)}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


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
    return re.sub(r"[\\`*\[\]<>|$&~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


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
