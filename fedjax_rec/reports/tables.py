"""Tables as CSV, Markdown and LaTeX. Users' text stays text in each."""

import re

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
    text = frame.map(guarded).rename(columns=guarded).to_csv(index=False, lineterminator="\r\n")
    return text if text.count("\r") > len(frame) + 1 else text.replace("\r\n", "\n")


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
