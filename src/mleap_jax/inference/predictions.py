"""A function of each row at the estimates, with its standard error by the delta method."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..alignment import refuse_unaligned
from ..common import (
    Floats,
    Mask,
    PyTree,
    TooLargeError,
    check_level,
    listing,
    power_of_two,
)
from ..data import Table, as_table, differences, headings_of
from ..datasets import Section
from ..execution.audits import faults_by_unit
from ..execution.blocks import Block
from ..fitting.covariance import Implicit
from ..fitting.result import Fit
from ..plan import MATRIX_FREE_DIRECTIONS, MATRIX_LIMIT, Engine, engine_for, rows_within_memory
from ..screening import has_gaps, row_fault
from ..sparse import Compressed
from ..tables import as_frame
from ..tracing.faults import Fault
from ..tracing.jaxprs import aval
from ..tracing.sparse import reading
from ..tracing.traced import Traced
from .averages import Averages
from .derived import FLOAT, Derived, jacobian
from .guards import require_estimates
from .sparse_gradients import with_errors

_NUMBERS_AT_ONCE = 2**17  # in the gradients of a chunk of rows, so that they stay in cache
_FEWEST_ROWS = 16  # in a chunk, however long the gradients
_MOST_SOLVES = 10_000  # by conjugate gradients, each a good part of a fit
_IF_NEW = "For a group that the fit has not seen, pass `marginal=True` to average over its effects."
_IF_AVERAGED = (
    "With `marginal=True` a new code may index only exchangeable effects, as in `u[code]`. "
    "Otherwise pass the code of a level that has the density you want."
)


class Prediction(NamedTuple):
    """Each has a leading axis of rows. `stderr` is on the scale of `fn`, before any transform."""

    value: PyTree
    stderr: PyTree
    lower: PyTree
    upper: PyTree

    def to_frame(self, backend: Literal["pandas", "polars"] = "pandas") -> Any:
        """As a pandas or Polars frame, if there is one number for each row."""
        if np.ndim(self.value) != 1:
            raise ValueError("A frame needs `fn` to return one number for each row.")
        return as_frame(self._asdict(), backend)


def predict(
    fit: Fit,
    fn: Callable[..., PyTree],
    data: PyTree,
    level: float = 0.95,
    *,
    transform: Callable[[Floats], Floats] | None = None,
    marginal: bool = False,
) -> Prediction:
    """`fn(params, *row)` for each row of `data`, with its standard error and confidence limits.

    Args:
        fit: its covariance is used, so that of `ml.sandwich(fit)` gives robust errors.
        fn: written in JAX, for one row.
        data: as for `fit`. A frame must have the columns that the fit had, in their order.
        level: of the limits, which are for `fn` itself and leave out the noise in a new row.
        transform: a monotone map for the value and the limits, such as an inverse link.
        marginal: average `fn` over the latent density, for a new group or the population. Leaves
            in which that is flat stay at their estimates. `transform` is applied afterwards.
    """
    require_estimates(fit, "predict")
    check_level(level)
    rows = Section(None, as_rows(fit, data), joint=False)
    with fit._working():
        derived = Derived(fit, fn, "fn", rows)
        averages = Averages(fit, derived) if marginal else None
        advice = (_IF_AVERAGED if marginal else _IF_NEW) * bool(fit._solution.predicted.any())
        missing = decided_by_gaps(derived.traced, "fn", [fit._solution.theta], rows, advice)
        found = averages.by_row(rows.table) if averages else with_errors(fit, derived, rows.table)
        value, stderr = found or _by_row(fit, derived, rows.table)
        value[missing] = stderr[missing] = np.nan
        if not fit._is_optimum:
            value[np.isnan(stderr)] = np.nan
        half = fit._solution.scheme.critical_value(level) * stderr
        value, stderr, lower, upper = map(
            derived.shaped, (value, stderr, value - half, value + half)
        )
        if transform is not None:
            value, *ends = jax.tree.map(
                lambda v: np.array(transform(v), float), (value, lower, upper)
            )
            lower, upper = (jax.tree.map(pick, *ends) for pick in (np.minimum, np.maximum))
    return Prediction(value, stderr, lower, upper)


def decided_by_gaps(
    traced: Traced, name: str, leaves: Sequence[Floats], rows: Section, advice: str
) -> Mask:
    """The results that a missing value decides. A bad index is an error, with any `advice`."""
    missing = np.zeros((rows.table.rows, aval(traced.jaxpr.outvars[0]).size), bool)
    audit = traced.audit(has_gaps(rows.table, traced.compared_columns()))
    for units, faults in faults_by_unit(audit, leaves, rows) if audit else ():
        missing[units] = faults == Fault.MISSING
        bad = np.argwhere(faults > Fault.MISSING)
        if len(bad):
            fault = Fault(int(faults[tuple(bad[0])]))
            error = row_fault(fault, name, rows, int(units[bad[0, 0]]))
            raise ValueError(f"{error} {advice}") if advice else error
    return missing


def _by_row(fit: Fit, derived: Derived, table: Table) -> tuple[Floats, Floats]:
    theta = fit._solution.theta
    covariance = fit._solution.covariance
    size = derived.size
    one_by_one = table.rows * size * MATRIX_FREE_DIRECTIONS < len(theta)
    if isinstance(covariance, Implicit) and covariance.order <= MATRIX_LIMIT and not one_by_one:
        covariance = covariance.factored
    if isinstance(covariance, Implicit) and table.rows * size > _MOST_SOLVES:
        raise TooLargeError(
            f"With {len(theta):,} parameters each standard error takes a solve with the Hessian, "
            f"and {table.rows * size:,} are too many. Pass the rows whose errors you need; the "
            "values alone come from `fit.params`, as in `X @ beta`."
        )
    step = power_of_two(_NUMBERS_AT_ONCE / (size * max(len(theta), derived.cost.width)))
    step = min(step, int(rows_within_memory(derived.cost, size, on_cpu=True)))
    step = min(max(step, _FEWEST_ROWS), table.rows)
    engine = engine_for(derived.cost, table.rows, size, passes=1)
    run = partial(derived.run, Engine.HOST if table.sparse else engine)
    value, stderr = np.empty((2, table.rows, size))
    matrices = table.compressed
    for start in range(0, table.rows if size else 0, step):
        rows = slice(start, min(start + step, table.rows))
        columns = table.read(rows, step, FLOAT)[0]
        count = rows.stop - start
        found = run(_on_chunk, theta, Block(columns), matrices)
        value[rows], gradients = (each[:count] for each in found)
        gradients = derived.given_zeros(derived.free(gradients.reshape(count * size, -1)))
        stderr[rows] = covariance.stderr_of(gradients).reshape(count, size)
    return value, np.where(np.isnan(value), np.nan, stderr)


def _on_chunk(
    fn: Traced, theta: jax.Array, block: Block, matrices: Mapping[str, Compressed]
) -> tuple[jax.Array, jax.Array]:
    """The values and their gradients."""
    wanted = jnp.eye(aval(fn.jaxpr.outvars[0]).size)
    return jax.vmap(partial(jacobian, reading(fn, matrices), theta, wanted))(*block.columns)


def as_rows(fit: Fit, data: PyTree) -> Table:
    """A frame by itself is read as the fit read its own: as a matrix, or else by column name."""
    refuse_unaligned(data)
    solution = fit._solution
    labelled = (axis for leaf in solution.layout.axes for axis in leaf if axis and None not in axis)
    known = [*solution.headings, *labelled]
    own = set(headings_of(data))
    if own and (solution.headings or not all(map(own.isdisjoint, known))):
        data = (data,)
    table = as_table(data).checked()
    for columns in table.headings:
        positions = tuple(map(str, range(len(columns))))
        if set(columns) == set(positions) and columns not in ((), *known):
            _refuse_columns(columns, [positions], strictly=True)
        if columns and known and columns not in known:
            _refuse_columns(columns, known, strictly=bool(solution.headings))
    return table


def _refuse_columns(columns: tuple[str, ...], known: Sequence[Any], strictly: bool) -> None:
    nearest = max(
        known, key=lambda each: (len({*each} & {*columns}), -abs(len(each) - len(columns)))
    )
    if set(nearest).isdisjoint(columns) and not strictly:
        return
    fault = differences(nearest, columns)
    raise ValueError(
        f"The columns of `data` are not those of the fit: {fault}. The fit had {listing(nearest)}. "
        "Select those, or pass `.to_numpy()` to go by position."
    )
