"""The two steps of an iteration, against weighted least squares and Newton's method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from negbin.families import DISPERSION, MEAN, NegativeBinomial, Poisson
from negbin.fitting import Block, MemoryBlocks, Problem, Stop, fit, is_well_conditioned
from negbin.fitting.irls import solve_uphill, update_beta
from negbin.matrix import Matrix

rng = np.random.default_rng(5)
X = np.column_stack([np.ones(200), rng.normal(size=(200, 2))])
Y = rng.negative_binomial(2, 2 / (2 + np.exp(X @ [1, 0.4, -0.3])), size=(4, 200)).astype(float)
BETA, THETA = np.array([0.9, 0.3, -0.2]), 1.7
PARAMS = np.append(BETA, np.log(THETA))[None]


def rows(y):
    return MemoryBlocks.from_rows(Block(np.atleast_2d(y), {MEAN: Matrix(X.T.copy())}))


def problem(y):
    return Problem.from_blocks(NegativeBinomial(), rows(y), Stop())


def test_update_beta_is_the_weighted_regression_of_the_working_response():
    y, eta = Y[0], X @ BETA
    mu = np.exp(eta)
    weights = THETA * mu * (y + THETA) / (mu + THETA) ** 2
    z = eta + THETA * (y - mu) / (mu + THETA) / weights
    expected = np.linalg.lstsq(X * np.sqrt(weights)[:, None], z * np.sqrt(weights))[0]
    model = problem(y)
    u, _ = update_beta(model.likelihood().expand(PARAMS), model.layout)
    assert_allclose(BETA + u[0], expected, rtol=1e-12)


def test_from_the_profile_an_iteration_is_newtons_step_in_beta_and_phi():
    """The gradient and Hessian in (beta, phi) are PyTorch's, of its own negative binomial."""
    torch = pytest.importorskip("torch")
    y, x = torch.tensor(Y[0]), torch.tensor(X)

    def loglik(point):
        theta = (y @ y) / y.sum() / torch.expm1(point[-1])
        logits = x @ point[:-1] - torch.log(theta)
        return torch.distributions.NegativeBinomial(theta, logits=logits).log_prob(y).sum()

    objective = (model := problem(Y[0])).objective()
    point = objective.to_point(fit(model, PARAMS, hold_theta=True).solution.params)
    gradient = torch.autograd.functional.jacobian(loglik, torch.tensor(point[0]))
    hessian = torch.autograd.functional.hessian(loglik, torch.tensor(point[0]))
    expected = torch.linalg.solve(-hessian, gradient)
    proposal = objective.propose(point)
    assert_allclose(proposal.step[0], expected, rtol=1e-7)
    assert_allclose(proposal.decrement[0], gradient @ expected, rtol=1e-7)


def test_a_batch_gets_the_fit_of_each_response():
    together = fit(problem(Y[0]).with_responses(rows(Y))).solution
    alone = [fit(problem(y)).solution.params[0] for y in Y]
    assert together.converged.all()
    assert_allclose(together.params, alone, rtol=1e-9)


@pytest.mark.parametrize("log_theta", [0.0, np.inf])
def test_a_theta_that_is_held_stays_where_it_starts(log_theta):
    model = problem(Y[0])
    start = model.start({DISPERSION: np.array([log_theta])})
    params = fit(model, start, hold_theta=True).solution.params
    assert params[0, model.layout.log_theta] == log_theta


@pytest.mark.parametrize("count", [1, 5, 200])
@pytest.mark.parametrize("last_sign", [1, -1])
def test_any_number_of_systems_is_solved_uphill(count, last_sign):
    roots = rng.normal(size=(count, 4, 9))
    information, sides = roots @ roots.mT, rng.normal(size=(count, 4, 2))
    expected = np.linalg.solve(information, sides)
    information[-1] *= last_sign
    assert_allclose(solve_uphill(information, sides), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("family", "most"), [(Poisson(), 2), (NegativeBinomial(2.0), 2), (NegativeBinomial(), 4)]
)
def test_the_start_leaves_few_passes_to_make(family, most):
    for y in Y:
        solution = fit(Problem.from_blocks(family, rows(y), Stop())).solution
        assert solution.converged[0]
        assert solution.iterations[0] <= most


@pytest.mark.parametrize("scale", [1e-100, 1.0, 1e100])
@pytest.mark.parametrize("gap", [1.0, 1e-2, 1e-4, 0.0])
def test_conditioning_is_the_least_eigenvalue_of_the_scaled_columns(gap, scale):
    columns = np.column_stack([X[:, :2], scale * (X[:, 1] + gap * X[:, 2])])
    least = np.linalg.svd(columns / np.linalg.norm(columns, axis=0), compute_uv=False)[-1] ** 2
    assert is_well_conditioned(columns.T @ columns) == (least > 5e-7) == (gap > 1e-3)


@pytest.mark.parametrize("value", [np.inf, np.nan, 0.0])
@pytest.mark.parametrize("at", [0, 2])
def test_a_column_that_is_empty_or_has_overflowed_is_not_well_conditioned(value, at):
    gram = np.eye(3)
    gram[at, at] = value
    with np.errstate(invalid="ignore"):
        assert not is_well_conditioned(gram)
