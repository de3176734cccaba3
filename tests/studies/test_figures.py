"""What a figure for a paper must show, and must not hide."""

from itertools import combinations

import pytest
from helpers import SMALL

import fedjax_rec as fr

KEYS = SMALL | {"rounds": 4, "eval.every": 2}


@pytest.fixture(scope="module")
def table(tiny):
    settings = {"plain": {"method": "fedmf"}, "wild": {"method": "fedmf", "client.lr": 1e30}}
    return fr.sweep(data=tiny, config=KEYS, settings=settings | {"pooled": {"method": "central-mf"}}, seeds=2)


@pytest.mark.parametrize("against", ["rounds", "seconds", "bytes"])
def test_every_setting_and_popularity_are_in_a_legend_that_covers_nothing(table, against):
    figure = table.plot_curves(against)
    figure.draw_without_rendering()
    [legend] = figure.legends
    [axis] = figure.axes
    pooled = "pooled: uploads nothing" if against == "bytes" else "pooled"
    shown = [text.get_text().strip() for text in legend.get_texts()]
    assert shown == ["plain", "wild: diverged on <DataFrame>", pooled, "popularity, test"]
    assert not legend.get_window_extent().overlaps(axis.get_tightbbox())
    low, high = axis.get_xlim()
    ticks = [x for x in axis.get_xticklabels(which="both") if x.get_text() and low <= x.get_position()[0] <= high]
    assert len(ticks) > 1
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(ticks, 2))
    heights = [y for band in axis.collections for path in band.get_paths() for y in path.vertices[:, 1]]
    assert 0 <= min(heights) <= max(heights) <= 1


def test_a_data_set_can_be_given_a_name(table):
    report = fr.report(table, names={"<DataFrame>": "Shop $1"})
    assert r"Shop \$1 HR@10" in report.text() and report.plot().axes[0].get_title() == r"Shop \$1"
    with pytest.raises(fr.InputError, match="No data set is called 'shop'"):
        fr.report(table, names={"shop": "Shop"})


def test_a_notebook_shows_a_whole_sweeps_summary_and_a_parts_rows(table, frame):
    assert "A sweep of 6 runs" in table._repr_html_() and "setting_id" in table.head(2)._repr_html_()
    shown = fr.load(frame.replace({"user": {"u00": "<b>"}}))._repr_html_()
    assert "&lt;b&gt;" in shown and "<td>13</td>" in shown


@pytest.mark.filterwarnings("ignore:Glyph 20013")  # matplotlib's font has no Chinese
def test_a_settings_name_is_safe_in_every_format(tiny, tmp_path):
    table = fr.sweep(data=tiny, config=KEYS, settings={"ω=1, Δ, Α, é, 中 \x1b[2J": {"method": "fedmf"}}, out=tmp_path)
    report = fr.report(table)
    report.plot().savefig(tmp_path / "curves.svg")
    files = [
        (tmp_path / name).read_text("utf-8") for name in ("results.csv", "summary.md", "summary.tex", "curves.svg")
    ]
    assert not any("\x1b" in text for text in (*files, *map(report.text, ("csv", "markdown", "latex"))))
    assert r"$\omega$=1, $\Delta$, A, é, {[}U+4E2D] \textbackslash{}x1b" in report.text("latex")


def test_counterfactuals_are_drawn_when_nothing_is_held_out(frame):
    keys = {"data.split": "none", "model.dim": 4, "rounds": 2}
    runs = fr.counterfactuals("fedmf", frame, keys, variants={"a": {}, "b": {"client.lr": 0.5}})
    far, score = runs.plot("a").axes
    assert [line.get_label() for line in far.lines] == ["b"] and not score.lines
