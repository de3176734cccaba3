"""What a figure for a paper must show, and must not hide."""

from itertools import combinations

import numpy as np
import pandas as pd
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


def test_a_figure_fits_a_column_in_true_type_and_its_lines_differ_without_colour(table, tmp_path):
    figure = table.plot_curves()
    figure.savefig(tmp_path / "curves.pdf")
    written = (tmp_path / "curves.pdf").read_bytes()
    assert b"/FontFile2" in written and b"/Type3" not in written and figure.get_figwidth() == 3.4
    [axis] = figure.axes
    drawn = [(line.get_linestyle(), line.get_marker()) for line in axis.lines if len(line.get_xdata())]
    assert len(set(drawn)) == len(drawn) == 3 and axis.get_ylabel() == "validation full NDCG@10"
    assert (
        "interval" in figure.get_suptitle() and "interval" not in table.query("seed == 0").plot_lines().get_suptitle()
    )


def test_any_column_of_numbers_can_be_drawn_over_the_grid(table):
    [axis] = table.assign(cost=10.0 + table["seed"]).plot_lines(metric="cost").axes
    np.testing.assert_array_equal(axis.containers[0][0].get_ydata().astype(float), [10.5, np.nan, 10.5])
    with pytest.raises(fr.InputError, match="no column of numbers 'status'"):
        table.plot_lines(metric="status")


def test_a_report_by_activity_has_the_means_of_each_group(table):
    plain = table.query("name == 'plain'")
    cells = fr.report(plain, metrics=["full_ndcg@10"], by="activity").cells.loc["plain"]
    lengths = plain.sweep.settings[0].first.activity
    groups = plain.by_activity("full_ndcg@10", bounds=np.unique(lengths) if len(set(lengths)) <= 10 else None)
    assert [cell.value for cell in cells[:-1]] == pytest.approx(groups["full_ndcg@10"].tolist())


@pytest.mark.slow
def test_counterfactuals_over_seeds_are_those_of_each_seed_and_are_saved(tiny, tmp_path):
    arguments = {"config": KEYS, "variants": {"a": {}, "b": {"client.lr": 0.5}}}
    runs = fr.counterfactuals("fedmf", tiny, seeds=2, out=tmp_path, **arguments)
    second = fr.counterfactuals("fedmf", tiny, seed=1, **arguments).distance("b", "a")
    saved = pd.read_csv(tmp_path / "distances.csv").query("variant == 'b' and seed == 1")
    assert saved["distance"].tolist() == pytest.approx(second.tolist()) and second.min() > 0
    assert runs.table()["hr@10"]["a"] == pytest.approx(runs.by_seed().query("variant == 'a'")["hr@10"].mean())
    assert [axis.get_title() for axis in runs.plot_paths("u03").axes] == ["user u03"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedmf", "pfedclr"])
def test_a_projection_of_two_dimensions_keeps_the_embeddings_lengths(tiny, method):
    result = fr.run(method, tiny, KEYS | {"model.dim": 2})
    points = result.plot_embeddings().axes[0].collections[0].get_offsets()
    expected = np.linalg.norm(result.state.shared["Q"], axis=1)
    np.testing.assert_allclose(np.sort(np.linalg.norm(points, axis=1)), np.sort(expected), rtol=1e-4)


@pytest.mark.slow
def test_a_report_says_when_the_buffer_is_idle_and_whose_skew_it_reduced(tiny):
    idle, busy = (fr.skew("pfedclr", tiny, KEYS | {"buffer.lr": rate}) for rate in (0, 1))
    assert "buffer is idle" in str(idle) and "buffer is idle" not in str(busy)
    np.testing.assert_allclose(idle.buffer["skew_left"], idle.buffer["skew"], rtol=1e-3)
    assert f"reduced the skew of {busy.buffer['reduced'].sum()} of 13 clients" in str(busy)
