"""The latent density by itself: what is known of a group that has no rows."""

from functools import cached_property

import numpy as np

from ..common import Floats, Indices, Mask, listing
from ..execution.processes import Team
from ..linalg.pattern import spared
from ..linalg.restricted import Subspace
from ..linalg.singular import orthonormal, pins
from ..objective.generic import generic
from .integrand import Integrand
from .marginal import Marginal
from .modes import Failure, Mode, find_mode
from .partition import Partition
from .program import LatentProgram
from .subspace import null_of, unrestricted
from .summand import Expansion, Grouping, Slopes
from .variables import Theta

_STEPS = 1000
_PRESENT = 1e-6  # a leaf's share of a flat direction, below which that is error
_SAME = 1e-12  # of the terms in the density, by which rounding may change their sum


class Population(Integrand):
    """A leaf in which the density has a flat direction has no mean, and is `held` as it is in u."""

    def __init__(self, program: LatentProgram, team: Team, theta: Theta, u: Floats) -> None:
        super().__init__(program, (), team)
        kinds = self.variables.kinds
        self.held: Mask = program.is_flat.copy()
        while True:
            normals = self.equalities.normals * ~self.held
            normals = orthonormal(normals[np.linalg.norm(normals, axis=1) > _PRESENT])
            null = null_of(self, self.expand(theta, u).hessian)
            flat = unrestricted(null, normals)
            if not len(flat):
                break
            # The shortest leaf first: effects around a flat mean have a density once that is held.
            is_involved = np.bincount(kinds, (flat**2).sum(axis=0)) > _PRESENT
            self.held |= kinds == np.where(is_involved, np.bincount(kinds), np.inf).argmin()
        self.subspace = Subspace(normals, pins(null)) if len(normals) else None
        blocks = self.pattern.blocks
        is_tied = np.isin(blocks, blocks[normals.any(axis=0)])
        self.groups: Indices = np.where(is_tied, blocks[is_tied.argmax()], blocks)  # independent
        self.theta = theta
        self.centre = self.mode(theta, u)
        is_bent = self.is_bent(theta, *self.centre)
        self.is_skewed: Mask = np.isin(self.groups, self.groups[is_bent]) & ~self.held

    @classmethod
    def at(cls, objective: Marginal, x: Floats, estimates: Floats) -> tuple["Population", Floats]:
        """That of a fit, and its entries. A limit may have no density, so x stands beside it."""
        program = objective.program
        latent = program.layout.latent
        entries = objective.integral.joint.push(x, np.empty((len(x), 0)))[0]
        entries = np.where(latent, estimates, entries)
        theta = program.variables.theta_of(entries)
        return cls(program, objective.team, theta, entries[latent]), entries

    def expand(self, theta: Theta, u: Floats) -> Expansion:
        found = super().expand(theta, u)
        hessian = found.hessian * spared(self.pattern.outer(~self.held, ~self.held))
        hessian[: self.size] += self.held
        return found._replace(gradient=found.gradient * ~self.held, hessian=hessian)

    def descents(self, theta: Theta, stack: Floats) -> tuple[Floats, Slopes]:
        """What is held has a standard Normal density of its own, to match `expand`."""
        moves = (stack - self.centre.u) * self.held
        values, slopes = super().descents(theta, stack - moves)
        in_u = np.where(self.held, moves, slopes.u)
        return values + np.vecdot(moves, moves) / 2, slopes._replace(u=in_u)

    def mode(self, theta: Theta, start: Floats) -> Mode:
        mode = find_mode(self, theta, start, _STEPS)
        if isinstance(mode, Failure):
            raise ValueError(
                f"`log_density` has no smooth mode in {self.named(mode.entries)} at the estimates, "
                "and one is needed to average over it or to draw from it."
            )
        return mode

    def named(self, entries: Mask | Indices) -> str:
        variables = self.variables
        numbers = np.unique(variables.kinds[entries])
        return listing([variables.layout.leaves[variables.latent[k]].name for k in numbers])

    def exchangeable(self) -> list[int]:
        """The leaves whose levels, along their first axis, may be put in any order."""
        theta = self.theta
        u = self.centre.u + generic(self.size) / np.sqrt(self.centre.here.hessian[: self.size])
        here = self.expand(theta, u)
        is_bound = self.held | self.equalities.normals.any(axis=0)

        def is_symmetric(entries: Indices, order: Indices) -> bool:
            moved = u.copy()
            moved[entries] = u[entries[order]]
            return abs(self.expand(theta, moved).value - here.value) < _SAME * here.magnitude

        found = []
        for leaf, entries in self.variables.positions().items():
            if entries.ndim and not is_bound[entries].any():
                levels = np.arange(len(entries))
                # Every order is made of these two.
                orders = np.roll(levels, 1), np.append(levels[:2][::-1], levels[2:])
                found += [leaf] * all(is_symmetric(entries, order) for order in orders)
        return found

    def rises(self, theta: Theta, mode: Mode, stack: Floats) -> Floats:
        """Of each entry's block, from the mode to each u in a stack, shared among its entries."""
        blocks = self.pattern.blocks
        points = np.vstack([mode.u, stack])
        values = self._by_block.values(theta, points, np.zeros(len(points), int))[:, :-1]
        rises = np.where(np.isfinite(values), values, np.inf)[1:] - values[0]
        return (rises / np.bincount(blocks, ~self.held).clip(1))[:, blocks]

    @cached_property
    def _by_block(self) -> Partition:
        blocks = self.pattern.blocks
        return Partition(self.summands, Grouping(blocks, np.zeros(blocks.max() + 1, int)))
