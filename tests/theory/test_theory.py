import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close
from scipy.special import expit

from fedjax_rec import theory

RNG = np.random.default_rng(0)
P, Q, DELTA = (RNG.normal(size=shape).astype(np.float32) for shape in (4, (9, 4), (9, 4)))
LABELS, WEIGHTS = (np.arange(9) < 3).astype(np.float32), RNG.dirichlet(np.ones(9)).astype(np.float32)


def dot(p, table):
    return table @ p


def tower(p, table):
    return jnp.tanh(table * p[None]).sum(axis=1)


def cross_entropy(scores):
    return WEIGHTS @ optax.sigmoid_binary_cross_entropy(scores, LABELS)


def test_the_terms_of_the_dot_product_are_the_papers():
    terms, s = theory.skew_terms(dot, cross_entropy, P, Q, Q + DELTA), expit(Q @ P)
    assert_close(terms.scaling, (WEIGHTS * s * (1 - s) * (DELTA @ P)) @ Q)
    assert_close(terms.shift, (WEIGHTS * (s - LABELS)) @ DELTA)
    assert_close(terms.skew, (WEIGHTS * (expit((Q + DELTA) @ P) - LABELS)) @ (Q + DELTA) - (WEIGHTS * (s - LABELS)) @ Q)


@pytest.mark.parametrize("score", [dot, tower])
def test_the_remainder_falls_as_the_square_of_the_gap_and_no_gap_is_no_skew(score):
    sizes = jnp.array([0.04, 0.02, 0.01, 0])
    terms = jax.jit(jax.vmap(lambda size: theory.skew_terms(score, cross_entropy, P, Q, Q + size * DELTA)))(sizes)
    remainders = np.linalg.norm(terms.remainder, axis=1)
    assert remainders[:2] / remainders[1:3] == pytest.approx([4, 4], rel=0.06)
    assert not np.any([terms.scaling[-1], terms.shift[-1]])
    assert np.abs(terms.skew[-1]).max() < np.finfo(np.float32).eps  # two kernels' rounding of one gradient
    exact = theory.skew(lambda p, table: cross_entropy(score(p, table)), P, Q, Q + 0.04 * DELTA)
    assert_close(terms.skew[0], exact, 1e-6)


def test_the_calibration_terms_match_autodiff():
    def loss(p, table):
        return cross_entropy(dot(p, table))

    def after_one_step(rate):
        return jax.grad(loss)(P, Q - rate * jax.grad(loss, 1)(P, Q))

    scaling, shift = jax.jit(theory.calibration_terms)(P, Q, LABELS, WEIGHTS, 0.3)
    assert_close(scaling + shift, 0.3 * jax.jacfwd(after_one_step)(0.0), 1e-6)
    assert theory.angle(shift, P) == pytest.approx(180, abs=1e-3)


def test_angles():
    assert theory.angle({"a": jnp.array([1.0, 0])}, {"a": jnp.array([2.0, 2])}) == pytest.approx(45)
    assert np.isnan(theory.angle(jnp.zeros(2), jnp.ones(2)))


def test_the_fitted_rate_is_the_known_one_and_its_interval_covers_it():
    assert_close(tuple(theory.fit_rate(0.8 ** np.arange(20))), (0.8, 0.8, 0.8))
    assert theory.fit_rate(np.array([1, 2, np.nan, 0, 3, 6])).gamma == pytest.approx(2)
    noisy = np.cumprod(1.05 * np.exp(RNG.normal(0, 0.1, (2000, 12))), axis=1)
    rates = jax.jit(jax.vmap(theory.fit_rate))(noisy)
    assert np.mean((rates.low < 1.05) & (rates.high > 1.05)) == pytest.approx(0.95, abs=0.015)


def test_rows_without_a_gap():
    ratios = theory.ratio(jnp.array([1.0, 0, 2, 0, 3, 1, 1]), jnp.array([2.0, 0, 0, 1, 2, jnp.nan, 4]))
    summary = jax.jit(theory.ratio_summary)(ratios)
    assert_close(summary, {"q10": 0, "median": 0.5, "q90": np.inf, "max": np.inf, "above_1": 0.4, "count": 5})
    assert np.isnan(theory.ratio_summary(jnp.full(3, jnp.nan))["median"])


def test_the_bound_is_no_number_when_the_assumption_fails():
    bound = jax.vmap(lambda gamma: theory.skew_bound(0.1, 2, 3, gamma))(jnp.array([0.5, 1, 1.2, jnp.nan]))
    assert bound.holds.tolist() == [True, False, False, False]
    assert bound.value[0] == pytest.approx(1.2) and np.isnan(bound.value[1:]).all()


@pytest.mark.parametrize("score", [dot, tower])
def test_the_top_eigenvalue_matches_a_dense_hessian(score):
    def loss(x):
        return cross_entropy(score(x[:4], x[4:].reshape(9, 4)))

    points = RNG.normal(size=(5, 40)).astype(np.float32)
    found = jax.jit(jax.vmap(lambda x: theory.top_eigenvalue(loss, x, jax.random.key(0))))(points)
    assert_close(found, np.linalg.eigvalsh(jax.vmap(jax.hessian(loss))(points))[:, -1], 1e-4)


@pytest.mark.parametrize("eigenvalues", [[-9, 1, 2], [-3, -3, -1], [0, 0, 0], [2, 2, 2]])
def test_the_top_eigenvalue_is_the_most_positive(eigenvalues):
    def loss(x):
        return (jnp.array(eigenvalues) * x["w"] ** 2).sum() / 2

    assert theory.top_eigenvalue(loss, {"w": jnp.ones(3)}, jax.random.key(1)) == pytest.approx(
        max(eigenvalues), abs=1e-4
    )


def test_the_rise_by_hand():
    rises = jax.vmap(lambda x: theory.loss_rise(lambda x: x @ x, x, 0.5))(jnp.array([[3.0, 4], [0, 0]]))
    assert_close(rises, np.array([5.5**2 - 25, 0]))
