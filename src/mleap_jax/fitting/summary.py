"""A regression table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..common import Indices, listing
from ..latent.integration import Integration
from ..tables import Printable
from .problem import ChangedError
from .record import Misfit, Solution
from .scheme import Scheme

_LONGEST = 40  # a longer table shows the first few rows of each leaf
_SHORTENED, _MODES = 24, 8  # rows of estimates, and of latent variables


@dataclass(frozen=True, repr=False, eq=False)
class Summary(Printable):
    """Print it, display it in a notebook, or pass `to_dict()` to a data frame."""

    _solution: Solution
    _level: float
    _constrained: bool
    _remarks: tuple[str, ...]  # the last of which is the status
    _misfit: Misfit | None = None

    def to_dict(self) -> dict[str, Any]:
        """Every row, by column: name, estimate, stderr, z, pvalue, lower, upper and label.

        If `nll` is not the data's log-density, `sandwich` follows `stderr`.
        """
        later = self._solution.predicted
        return self._columns(np.argsort(later, kind="stable") if later.any() else slice(None))

    def _columns(self, entries: Indices | slice) -> dict[str, Any]:
        solution = self._solution
        layout = self._solution.layout
        estimate = solution.theta[entries].copy()
        stderr = solution.covariance.stderr(entries)
        least, most = layout.limits[:, entries]
        # Zero is no null hypothesis for a parameter whose range excludes it, or for a prediction.
        tested = (least < 0) & (most > 0) & (stderr > 0) & ~solution.predicted[entries]
        trusted = stderr if self._misfit is None else np.where(stderr == 0, 0, np.nan)
        z = estimate / np.where(tested, trusted, np.nan)
        lower, upper = solution.wald_limits(entries, trusted, self._level, self._constrained)
        numbers = np.arange(len(solution.theta))[entries]
        return {
            "name": [layout.names[k] for k in numbers],
            "estimate": estimate,
            "stderr": stderr,
            **({} if self._misfit is None else {"sandwich": self._misfit.stderr[entries]}),
            "z": z,
            "pvalue": solution.scheme.two_sided(z),
            "lower": lower,
            "upper": upper,
            "label": [layout.labels[k] for k in numbers],
        }

    @cached_property
    def _printed(self) -> dict[str, Any]:
        return self._columns(shown_entries(self._solution))

    @property
    def _cells(self) -> list[list[str]]:
        tail = (1 - self._level) / 2
        printed = self._printed
        columns = {
            "estimate": ("estimate", "{:.6g}".format),
            "stderr": ("std. error", "{:.4g}".format),
            "sandwich": ("sandwich", "{:.4g}".format),
            "z": ("z" if np.isinf(self._solution.scheme.degrees) else "t", "{:.2f}".format),
            "pvalue": ("p", lambda p: "<0.001" if p < 1e-3 else f"{p:.3f}"),
            "lower": (f"{100 * tail:.4g}%", "{:.5g}".format),
            "upper": (f"{100 - 100 * tail:.4g}%", "{:.5g}".format),
        }
        columns = {key: column for key, column in columns.items() if key in printed}
        rows = [["", *(heading for heading, _ in columns.values())]]
        for k, label in enumerate(printed["label"]):
            cells = [written(printed[key][k]) for key, (_, written) in columns.items()]
            if printed["stderr"][k] == 0:
                cells[1:] = ["fixed", *[""] * (len(cells) - 2)]
            rows.append([label, *("" if cell == "nan" else cell for cell in cells)])
        more = np.sum(~self._solution.layout.mirrored) - len(printed["name"])
        if more:
            rows.append([f"... {more:,} more", *[""] * len(columns)])
        return rows

    @property
    def _notes(self) -> tuple[str, ...]:  # type: ignore[override]
        printed = self._printed
        notes = []
        least, most = self._solution.layout.limits[:, shown_entries(self._solution)]
        outside = (printed["lower"] < least) | (printed["upper"] > most)
        if self._constrained:
            notes.append("Limits are found on the unconstrained scale, and mapped back.")
        elif outside.any():
            notes.append(
                f"A limit of {listing(np.array(printed['label'])[outside])} lies outside its "
                "range. Pass constrained=True for limits that stay inside."
            )
        return *self._remarks[:-1], *notes, self._remarks[-1]


def summarise(fit: Any, level: float, constrained: bool) -> Summary:
    solution = fit._solution
    has_prior, nodes = fit._outline
    misfit, doubts = _tested(fit)
    figures = f"n = {solution.total_weight:,.10g}   log-likelihood = {fit.loglik:.8g}"
    if has_prior:
        figures += f"   loss with prior = {fit.loss:.8g}"
    else:
        aic, bic = (fit.aic, fit.bic) if misfit is None else (np.nan, np.nan)
        figures += f"   AIC = {aic:.8g}   BIC = {bic:.8g}"
    notes = [figures, f"Covariance: {solution.covariance_kind}.", *doubts]
    degrees = solution.scheme.degrees
    if np.isfinite(degrees):
        notes.append(f"Limits and p-values use Student's t on {degrees:,.10g} degrees of freedom.")
    zeros = np.count_nonzero(solution.zeros & (solution.theta == 0))
    if zeros:
        notes.append(f"Exact zeros: {zeros:,}. Standard errors are conditional on them.")
    if solution.restrictions:
        notes.append(
            f"Equalities: {solution.restrictions:,}, each of which costs a degree of freedom."
        )
    if nodes:
        integration = Integration(**solution.options.get("integration", {"nodes": nodes}))
        notes.append(
            f"Integrated out by {integration.method}: {listing(solution.layout.latent_leaves)}, "
            f"shown as conditional modes with prediction errors. {integration.accuracy}"
        )
    notes.append(f"Status: {fit.status}. {fit.message}")
    scheme = Scheme(solution.scheme.sampling, degrees=solution.scheme.degrees)
    without_rows = solution._replace(groups=None, scheme=scheme, snapshot=None)
    return Summary(without_rows, level, constrained, tuple(notes), misfit)


def _tested(fit: Any) -> tuple[Misfit | None, list[str]]:
    """Any failure of the information identity, and what there is to say of it."""
    try:
        misfit = fit._misfit
    except ChangedError:
        return None, ["The data have changed since the fit, so `nll` was not tested against them."]
    if misfit is None:
        return None, []
    return misfit, [
        f"`nll` is not these data's log-density: the variance of its scores is {misfit.ratio:.3g} "
        "times its curvature, and the two should be equal. So its standard errors give no z, p, "
        "limits or criteria. Estimate the scale or dispersion as a parameter, or use "
        "`ml.sandwich(fit)`, whose errors are shown."
    ]


def shown_entries(solution: Solution) -> Indices:
    """Those that are printed: a symmetric entry once, and if there are many, each leaf's first."""
    layout = solution.layout
    later = solution.zeros | solution.layout.mirrored
    place = np.concatenate([np.cumsum(~later[leaf.entries]) for leaf in layout.leaves])
    place = np.where(later, len(later), place)
    estimated = np.flatnonzero(~solution.predicted & ~layout.mirrored)
    latent = np.flatnonzero(solution.predicted)

    def shortened(entries: Indices, length: int, most: int) -> Indices:
        if length <= _LONGEST:
            return entries
        return np.sort(entries[np.argsort(place[entries], kind="stable")[:most]])

    shown = shortened(estimated, len(estimated), _SHORTENED)
    return np.append(shown, shortened(latent, len(estimated) + len(latent), _MODES))
