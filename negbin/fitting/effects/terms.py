"""Terms: sets of effects that are estimated, but are not among the solver's parameters.

A term adds Z b to one linear predictor. It has some levels, and the same columns within each. Its
codes and columns travel with the rows, in `Block.terms`.

    model            levels x width    prior                 integrated
    absorb="firm"    firms x 1         none                  no
    (1 + x | g)      groups x 2        a Cholesky factor     yes
    s(x), te(x, z)   1 x k             a scale per penalty   yes

The effects of all the terms stand in one vector, term by term. Within a term they go column by
column, so that its part of the vector has the shape (width, levels).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import block_diag, csc_array, csr_array, eye_array, kron

from negbin.families import MEAN, Family, ZeroInflated
from negbin.fitting.effects.priors import Cholesky, Prior, Wiggliness
from negbin.fitting.rows import Block, TermRows, add
from negbin.matrix import Floats, Indices, Mask, Matrix, slices_of
from negbin.parallel import cached_property, fold, for_each

TYPICAL = -1
"""The code of a row that stands for no group in particular, as in a reference grid."""

NEW = -2
"""The code of a group that the fit has not seen. Each lower code is another such group."""

# Threads share the products with dense columns in runs of so many rows. A few are quickly copied.
_RUN_ROWS, _FEW_ROWS = 16_384, 5_000
# For more sums than this, copying the terms' columns together costs less than a product for each.
_MANY_SUMS = 30
# A prior's jacobian is differenced over this share of its largest scale.
_SCALE_STEP = 1e-7


@dataclass(frozen=True, eq=False)
class Term:
    """What a set of effects is, whatever the rows.

    Attributes
    ----------
    prior
        The distribution of each level's effects. None leaves them free.
    integrated
        Whether they are integrated out of the likelihood, and not merely maximised.
    basis
        The matrix that takes the effects of which `prior` speaks to those of the user's columns.
        A random term of one column that has no basis is an intercept.
    """

    predictor: str
    n_levels: int
    width: int = 1
    prior: Prior | None = None
    integrated: bool = False
    basis: Floats | None = None

    @classmethod
    def random(
        cls, predictor: str, n_levels: int, columns: Floats | None, *, correlated: bool = True
    ) -> Term:
        """Return normal effects on independent columns of shape (width, rows), or on a constant.

        The basis gives the columns a mean square of 1, and makes correlated ones orthogonal. So
        the user's units and origins do not reach the solver.
        """
        if columns is None:
            return cls(predictor, n_levels, prior=Cholesky(), integrated=True)
        if correlated:
            triangle = np.asarray(np.linalg.qr(columns.T, mode="r"))
            triangle *= np.sign(triangle.diagonal())[:, None]
        else:
            triangle = np.diag(np.linalg.norm(columns, axis=1))
        basis = np.linalg.inv(triangle) * np.sqrt(columns.shape[1])
        prior = Cholesky(len(columns), diagonal=not correlated)
        return cls(predictor, n_levels, len(columns), prior, integrated=True, basis=basis)

    @classmethod
    def smooth(cls, predictor: str, shares: Floats) -> Term:
        """Return the penalised part of a smooth, whose penalties have these diagonals."""
        return cls(predictor, 1, shares.shape[1], Wiggliness(shares), integrated=True)

    @property
    def size(self) -> int:
        return self.width * self.n_levels

    @property
    def n_scales(self) -> int:
        return self.prior.size if self.prior else 0

    @property
    def is_absorbed(self) -> bool:
        return self.prior is None

    @property
    def is_random(self) -> bool:
        """Whether its levels are a sample of groups, so that a new group has effects of its own."""
        return self.prior is not None and self.n_levels > 1


@dataclass(frozen=True)
class Terms:
    """A model's terms, with the absorbed ones first, and how they are to be fitted.

    Attributes
    ----------
    method
        ``"ml"``; ``"reml"``, which integrates out the mean's coefficients too; or ``"modified"``,
        which allows for the number of absorbed effects.
    quadrature
        The number of nodes for a lone random intercept; None takes as many as it needs.
    held
        The scales that are given, by their position among all the terms' scales.
    expects_zeros
        Whether Laplace's determinant has the expected information on which counts are zero.
    """

    members: tuple[Term, ...]
    method: str = "ml"
    quadrature: int | None = None
    held: Mapping[int, float] = field(default_factory=dict)
    expects_zeros: bool = False

    def __iter__(self) -> Iterator[Term]:
        return iter(self.members)

    @property
    def absorbed(self) -> tuple[Term, ...]:
        return tuple(term for term in self if term.is_absorbed)

    @property
    def n_scales(self) -> int:
        return sum(term.n_scales for term in self)

    @property
    def are_integrated(self) -> bool:
        """Whether any effects are integrated out, as those of random terms and smooths are."""
        return any(term.integrated for term in self)

    @property
    def is_lone_intercept(self) -> bool:
        """Whether the likelihood is a product of integrals over one intercept of the mean each."""
        kinds = [(t.is_random, t.width == 1 and t.basis is None, t.predictor) for t in self]
        return kinds == [(True, True, MEAN)] and self.method == "ml"

    def bounded_for(self, family: Family) -> Terms | None:
        """Return the terms to fit where zero inflation leaves the approximation no maximum."""
        is_laplace = self.are_integrated and not self.is_lone_intercept
        is_open = is_laplace and isinstance(family, ZeroInflated) and not self.expects_zeros
        return replace(self, expects_zeros=True) if is_open else None

    def without(self, index: int) -> Terms | None:
        """Return the other terms, if there are any, with no scale held.

        An intercept that is left alone keeps Laplace's approximation, so that the fits compare.
        """
        members = (*self.members[:index], *self.members[index + 1 :])
        others = replace(self, members=members, quadrature=1, held={})
        return others if members or self.method == "reml" else None

    def holding_sd(self, index: int, column: int, sd: float) -> Terms:
        """Return the terms with the standard deviation of one column of a random term given."""
        term, first = self.members[index], sum(t.n_scales for t in self.members[:index])
        basis = np.eye(1) if term.basis is None else term.basis
        if term.n_scales == term.width:
            return replace(self, held={**self.held, first + column: sd / basis[column, column]})
        # The basis is rotated until that column's effect rests on the first scale alone.
        basis = basis @ np.linalg.qr(basis[column, :, None], mode="complete").Q
        members = (*self.members[:index], replace(term, basis=basis), *self.members[index + 1 :])
        return replace(self, members=members, held={**self.held, first: sd / basis[column, 0]})


def consecutive(sizes: Iterable[int]) -> list[slice]:
    """Return where things of these sizes stand, when they are laid end to end."""
    return [slice(*pair) for pair in pairwise(accumulate(sizes, initial=0))]


@dataclass(frozen=True)
class TermMatrix:
    """Z: the columns of some terms on some rows, with one matrix for each predictor.

    A row whose code is negative, as `TYPICAL` and `NEW` are, has zeros for that term.
    """

    terms: Sequence[Term]
    rows: Sequence[TermRows]
    n_rows: int

    @classmethod
    def from_block(cls, terms: Sequence[Term], block: Block) -> TermMatrix:
        """Return Z for a block's first terms, in their bases."""
        rows = [
            given if term.basis is None else given._replace(columns=term.basis.T @ given.columns)
            for term, given in zip(terms, block.terms, strict=False)
        ]
        return cls(terms, rows, block.n_rows)

    @cached_property
    def slices(self) -> list[slice]:
        """Where each term's effects stand."""
        return consecutive(term.size for term in self.terms)

    @property
    def size(self) -> int:
        return int(self.slices[-1].stop)

    @cached_property
    def predictors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(term.predictor for term in self.terms))

    def spread(self, effects: Floats, predictor: str = MEAN) -> Floats:
        """Return Z b, for effects that run along the first axis. Each column is contiguous."""
        by_column, levels = effects.T, self._levels[predictor]
        columns_shape = by_column.shape[:-1]
        spread = np.zeros((*columns_shape, self.n_rows))
        tables = [
            np.ascontiguousarray(by_column[..., at]).reshape(*columns_shape, *shape)
            for at, shape, _, _ in levels
        ]

        def add_run(run: slice) -> None:
            own = spread[..., run]
            for at, columns in self._dense[predictor]:
                own += by_column[..., at] @ columns[:, run]
            for table, (_, _, codes, given) in zip(tables, levels, strict=True):
                rows = table.take(codes[run], axis=-1, mode="clip")
                if given is None:
                    own += rows[..., 0, :]
                else:
                    own += np.einsum("...wn,wn->...n", rows, given[:, run])

        for_each(add_run, self._runs)
        return spread.T

    def sums(self, values: Any, predictor: str = MEAN) -> Floats:
        """Return Z'v, for rows that run along the first axis. A sparse v gives a dense result."""
        if predictor in self._grouped:
            product = self._grouped[predictor] @ values
            sums: Floats = product if isinstance(product, np.ndarray) else product.toarray()
        else:
            sums = np.zeros((self.size, *values.shape[1:]))
        if (dense := self._dense[predictor]) and self.n_rows:
            rows = values if isinstance(values, np.ndarray) else csr_array(values)

            def of_run(run: slice) -> Floats:
                own, parts = rows[run], [columns[:, run] for _, columns in dense]
                if len(parts) > 1 and math.prod(values.shape[1:]) > _MANY_SUMS:
                    return np.asarray(np.concatenate(parts) @ own)
                return np.concatenate([part @ own for part in parts])

            sums[np.r_[*(at for at, _ in dense)]] = fold(of_run, self._runs, add)
        return sums

    def cross(self, design: Matrix, weights: Floats, predictor: str = MEAN) -> Floats:
        """Return Z'WX for a design X."""
        dense = self.sums(np.multiply(design.dense.T, weights[:, None], order="C"), predictor)
        if design.sparse is None or design.sparse_at is None:
            return dense
        cross = np.empty((self.size, design.n_columns))
        cross[:, ~design.sparse_at] = dense
        cross[:, design.sparse_at] = self.sums(design.sparse * weights[:, None], predictor)
        return cross

    def to_sparse(self, predictor: str = MEAN) -> Any:
        """Return a predictor's Z, with shape (rows, effects)."""
        if predictor in self._grouped and not self._dense[predictor]:
            return self._grouped[predictor].T
        return self._transposed(predictor, range(len(self.terms))).T

    @cached_property
    def _runs(self) -> list[slice]:
        return slices_of(self.n_rows, _RUN_ROWS)

    @cached_property
    def _dense(self) -> dict[str, list[tuple[slice | Indices, Floats]]]:
        """The terms of one level, for BLAS. They are joined where the rows are few to copy."""
        dense: dict[str, list[Any]] = {name: [] for name in self.predictors}
        for term, (codes, columns), at in zip(self.terms, self.rows, self.slices, strict=True):
            if codes is None:
                dense[term.predictor].append((at, columns))
        for own in dense.values():
            if len(own) > 1 and self.n_rows <= _FEW_ROWS:
                own[:] = [(np.r_[*(at for at, _ in own)], np.concatenate([c for _, c in own]))]
        return dense

    @cached_property
    def _levels(self) -> dict[str, list[tuple[slice, tuple[int, int], Any, Floats | None]]]:
        """The other terms: their places, shapes, codes, and columns with 0 at a negative code."""
        levels: dict[str, list[Any]] = {name: [] for name in self.predictors}
        for term, (codes, columns), at in zip(self.terms, self.rows, self.slices, strict=True):
            if codes is not None:
                if codes.min(initial=0) < 0:
                    columns = (codes >= 0)[None] * (1.0 if columns is None else columns)
                levels[term.predictor].append((at, (term.width, term.n_levels), codes, columns))
        return levels

    @cached_property
    def _grouped(self) -> dict[str, Any]:
        """Z' for each predictor's terms with levels, if it has any."""
        grouped = [index for index, rows in enumerate(self.rows) if rows.codes is not None]
        return {name: self._transposed(name, grouped) for name, own in self._levels.items() if own}

    def _transposed(self, predictor: str, indices: Iterable[int]) -> csc_array[np.float64]:
        members = [index for index in indices if self.terms[index].predictor == predictor]
        places = consecutive(self.terms[index].width for index in members)
        shape = (self.n_rows, places[-1].stop)
        kind = np.int32 if shape[0] * shape[1] + self.size < 2**31 else np.int64
        values, positions = np.ones(shape), np.empty(shape, dtype=kind)
        for index, place in zip(members, places, strict=True):
            (codes, columns), at = self.rows[index], self.slices[index]
            if columns is not None:
                values[:, place] = columns.T
            if codes is not None and codes.min(initial=0) < 0:
                values[codes < 0, place] = 0
                codes = np.maximum(codes, 0)
            firsts = np.arange(at.start, at.stop, self.terms[index].n_levels)
            positions[:, place] = firsts if codes is None else codes[:, None] + firsts
        starts = np.arange(0, values.size + 1, shape[1], dtype=kind)
        arrays: Any = (values.ravel(), positions.ravel(), starts)
        return csc_array(arrays, shape=(self.size, self.n_rows))


class TermPrior(NamedTuple):
    """The index of a term that has a prior, that prior, and where its effects and scales stand."""

    term: int
    prior: Prior
    effects: slice
    scales: slice


@dataclass(frozen=True)
class Scaling:
    """Lambda, the block diagonal matrix that takes the spherical effects u to b, at some scales.

    A term without a prior has b = u.
    """

    terms: Sequence[Term]
    scales: Floats

    @cached_property
    def priors(self) -> list[TermPrior]:
        effects = consecutive(term.size for term in self.terms)
        scales = consecutive(term.n_scales for term in self.terms)
        priors = enumerate(term.prior for term in self.terms)
        return [TermPrior(k, prior, effects[k], scales[k]) for k, prior in priors if prior]

    @property
    def is_random(self) -> Mask:
        """Which scales belong to random terms."""
        return np.repeat([t.is_random for t in self.terms], [t.n_scales for t in self.terms])

    @property
    def is_sd(self) -> Mask:
        """Which scales stand on the diagonal of their factor."""
        return np.concatenate([J.trace(axis1=1, axis2=2) != 0 for J in self.jacobians.values()])

    @cached_property
    def factors(self) -> dict[int, Floats]:
        """The block of one level of each term that has a prior, by the term's index."""
        return {index: prior.factor(self.scales[own]) for index, prior, _, own in self.priors}

    @cached_property
    def jacobians(self) -> dict[int, Floats]:
        return {index: prior.jacobian(self.scales[own]) for index, prior, _, own in self.priors}

    def times(self, values: Floats, *, transposed: bool = False) -> Floats:
        """Multiply by Lambda, or by its transpose, along the first axis."""
        if not self.priors:
            return values
        product = values.copy()
        for index, _, at, _ in self.priors:
            factor = self.factors[index].T if transposed else self.factors[index]
            own = product[at].reshape(len(factor), -1)
            own[:] = factor.dot(own)
        return product

    def derivatives(self, values: Floats, *, transposed: bool = False) -> Floats:
        """Return the derivative of `times` in each scale, along a new last axis."""
        slopes = np.zeros((len(self.scales), *values.shape))
        for index, _, at, own in self.priors:
            jacobian = self.jacobians[index].mT if transposed else self.jacobians[index]
            width = jacobian.shape[-1]
            moved = jacobian.reshape(-1, width).dot(values[at].reshape(width, -1))
            slopes[own, at] = moved.reshape(len(jacobian), at.stop - at.start, *values.shape[1:])
        return slopes.transpose(*range(1, slopes.ndim), 0)

    def curvature(self, slopes: Mapping[int, Floats]) -> Floats:
        """Return the Hessian in the scales of a linear function of each level's block."""
        curvature = np.zeros((len(self.scales),) * 2)
        for index, prior, _, own in self.priors:
            rho = self.scales[own]
            is_linear = prior.jacobian(2 * rho) is self.jacobians[index]
            if not is_linear and (step := _SCALE_STEP * abs(rho).max()):
                total = slopes[index].sum(axis=2).ravel()
                moved = np.array([prior.jacobian(rho + step * unit) for unit in np.eye(len(rho))])
                changes = (moved - self.jacobians[index]).reshape(len(rho), len(rho), -1) @ total
                curvature[own, own] = (changes + changes.T) / (2 * step)
        return curvature

    def to_sparse(self) -> Any:
        blocks = [
            kron(self.factors.get(index, np.eye(term.width)), eye_array(term.n_levels), "csr")
            for index, term in enumerate(self.terms)
        ]
        return csr_array(block_diag(blocks))

    def at_boundary(self) -> Mask:
        """Tell which scales are 0 where the covariance is level in them, and so at a boundary."""
        is_level = np.zeros(len(self.scales), dtype=bool)
        for index, _, _, own in self.priors:
            is_level[own] = ~(self.jacobians[index] @ self.factors[index].T).any(axis=(1, 2))
        return np.asarray(is_level & (self.scales == 0))
