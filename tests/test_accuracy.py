"""The figures that the manual promises, at full size."""

import fedjax_rec as fr


def test_the_default_clearly_beats_popularity_on_synthetic():
    result = fr.run()
    assert result.test["hr@10"] > result.baselines["popularity"]["hr@10"] + 0.1


def test_the_default_on_ml_100k(real_data):
    private = fr.run(data="ml-100k")
    assert all(private.config[key] > 0 for key in ("sam.rho_shared", "sam.rho_private", "buffer.rank"))
    assert private.privacy["epsilon_per_round"] <= 10_000
    assert private.test["hr@10"] >= 0.60 and 0.39 < private.baselines["popularity"]["hr@10"] < 0.43
    assert fr.run(data="ml-100k", config={"privacy.noise": 0}).test["hr@10"] >= 0.62


def test_pfedclr_gives_its_published_figure_when_the_protocol_leaks(real_data):
    assert fr.run("pfedclr", "ml-100k", preset="paper", protocol="published").test["hr@10"] >= 0.98
