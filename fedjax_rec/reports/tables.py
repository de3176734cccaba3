"""Tables as CSV, Markdown and LaTeX. Users' text stays text in each."""

import re

import pandas as pd

_GREEK = "alpha beta gamma delta eta lambda mu nu rho sigma"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "ε": r"$\varepsilon$"}
_LATEX |= {"†": r"$\dagger$", "×": r"$\times$", "*": "{*}", "≤": r"$\le$", "≥": r"$\ge$"}
_LATEX |= {c: f"$\\{name}$" for c, name in zip("αβγδηλμνρσ", _GREEK.split(), strict=True)}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


def to_csv(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def guarded(value: object) -> object:
        return "'" + value if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    return frame.map(guarded).rename(columns=guarded).to_csv(index=False, lineterminator="\n")


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def _cells(frame: pd.DataFrame) -> list[list[str]]:
    return [list(map(str, row)) for row in (frame.columns, *frame.itertuples(index=False))]


def to_markdown(frame: pd.DataFrame, notes: list[str]) -> str:
    header, *rows = ([markdown_text(cell) for cell in row] for row in _cells(frame))
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n\n".join(["\n".join(lines), *map(markdown_text, notes)]) + "\n"


def to_latex(frame: pd.DataFrame, notes: list[str]) -> str:
    """A `table` for the booktabs package, with the notes as its caption."""
    header, *rows = (" & ".join(latex_text(cell) for cell in row) + r" \\" for row in _cells(frame))
    lines = [r"\begin{table}", rf"\caption{{{latex_text(' '.join(notes))}}}"]
    lines += [rf"\begin{{tabular}}{{{'l' * frame.shape[1]}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
