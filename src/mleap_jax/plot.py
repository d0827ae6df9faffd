"""Pictures of results. Each function takes an optional Matplotlib `ax`, and returns the `ax`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy
from jax.tree import leaves
from numpy.typing import ArrayLike

from .alignment import refuse_unaligned
from .common import Floats, Indices, PyTree, check_level, critical_value, full_precision
from .datasets import Dataset
from .fitting.path import Path
from .fitting.result import Fit
from .fitting.scheme import Scheme
from .inference import grids
from .inference.design_effects import design_effects
from .inference.holding import one_entry
from .inference.posterior.result import Posterior
from .inference.predictive.result import Predictive
from .inference.profiles import spanning
from .inference.wald import delta
from .names import Catalogue, Names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "contour",
    "curve",
    "error_curve",
    "estimates",
    "history",
    "path",
    "posterior",
    "profile",
    "residuals",
]

_MOST_NAMES, _MOST_TICKS = 40, 7
_PANELS_ACROSS, _PANEL_INCHES = 4, np.array([3.0, 2.4])
_BINS, _SHOWN_MASS = 50, 0.995  # of a marginal
_LONG_TICKS = 5  # that fit side by side, with labels such as -0.00015
_CURVE_POINTS, _PROFILE_POINTS = 400, 49
_CONTOUR_FITS, _CONTOUR_POINTS = 21, 201  # along each axis: fitted, and interpolated
_BEYOND = 1.15  # the outermost contour, at which its axes end
_OVERSHOOT = 0.5  # of the data's range, by which a curve may widen the axes
_WORSE = 3  # held-out loss is shown up to this many times its rise under the strongest prior
_DECADES = 3  # shown on each side of the least test error; and spanned before a scale turns to logs


def curve(
    fitted: Any,
    x: Any,
    y: ArrayLike,
    ax: "Axes | None" = None,
    *,
    predict: Any = None,
    label: str = "fit",
    level: float | None = None,
) -> "Axes":
    """A fitted curve over the data, for an estimator or for a `Fit` with `predict(params, x)`.

    `level` adds a pointwise confidence band, for which `predict` must be written in JAX.
    """
    refuse_unaligned(x, "`x`", y=y)
    points = np.asarray(x, float).reshape(len(x), -1)
    if points.shape[1] != 1:
        raise ValueError(f"A curve needs one column of `x`, not {points.shape[1]}.")
    if predict is None and isinstance(fitted, Fit):
        raise TypeError("A `Fit` has no curve of its own. Pass predict=lambda params, x: ...")
    grid = np.linspace(points.min(), points.max(), _CURVE_POINTS)
    column = type(x)({x.columns[0]: grid}) if hasattr(x, "columns") else grid[:, None]
    if level is None:
        with full_precision():
            values = fitted.predict(column) if predict is None else predict(fitted.params, grid)
    elif predict is None:
        values, stderr = fitted.predict(column, return_std=True)
    else:
        values, stderr = delta(fitted, lambda params: predict(params, grid))
    drawn = np.array([values], float)
    if level is not None:
        check_level(level)
        scheme = fitted._solution.scheme if isinstance(fitted, Fit) else Scheme()
        height = scheme.critical_value(level)
        drawn = values + height * stderr * np.array([[0], [-1], [1]])
    ax = _axes(
        ax,
        getattr(x, "columns", [getattr(x, "name", None) or "x"])[0],
        getattr(y, "name", None) or "y",
    )
    if not ax.collections:
        ax.scatter(points, y, s=14, color="0.55", label="data")
    (line,) = ax.plot(grid, drawn[0], label=_text(label))
    if level is not None:
        style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
        ax.fill_between(grid, drawn[1], drawn[2], label=f"{100 * level:g}% band", **style)
    least = np.nanmin(observed := np.asarray(y, float))
    most = np.nanmax(observed)
    _confine(ax, least - _OVERSHOOT * (most - least), most + _OVERSHOOT * (most - least))
    ax.legend()
    return ax


def history(
    fit: Fit,
    reference: "Fit | PyTree" = None,
    ax: "Axes | None" = None,
    *,
    label: str | None = None,
) -> "Axes":
    """The loss by step; or, on a log scale, its distance above the loss at `reference`.

    `reference` is another `Fit`, or parameters such as a closed-form solution.
    """
    losses = fit.history
    if isinstance(reference, Fit):
        losses = losses - reference.loss
    elif reference is not None:
        if fit._outline.nodes:
            raise ValueError("With latent variables `reference` must be a `Fit`, not parameters.")
        given = fit._given
        axes = fit._solution.layout.axes
        with full_precision():
            losses = losses - float(
                fit.model._loss(reference, Dataset.of(fit.model._parts, *given), axes)
            )
    ax = _axes(
        ax,
        "step (epoch for SGD)",
        "loss" if reference is None else "loss above the reference",
    )
    if reference is not None:
        losses = np.maximum(losses, np.spacing(abs(fit.loss)))
        ax.set_yscale("log")
    ax.plot(
        losses,
        label=_text(label or ("default" if fit.solver is None else type(fit.solver).__name__)),
    )
    if reference is None:
        _scale_to_show(ax, "y", np.fmax(np.abs(losses), 1))
    ax.legend()
    return ax


def error_curve(errors: Any, ax: "Axes | None" = None) -> "Axes":
    """Training and test error against degree, from `ml.error_curve`."""
    ax = _axes(ax, "degree", "mean squared error")
    ax.semilogy(errors.degrees, errors.train, "o-", label="training")
    ax.semilogy(errors.degrees, errors.test, "o-", label="test")
    ax.axvline(errors.best_degree, color="0.5", linestyle=":", label="least test error")
    if 0 < (least := np.nanmin(errors.test)) < np.inf:  # a perfect fit has an error of 1e-30
        simplest = np.asarray(errors.train)[np.argmin(errors.degrees)]
        _confine(ax, least / 10**_DECADES, max(least * 10**_DECADES, 10 * simplest))
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.legend()
    return ax


def path(result: Path, ax: "Axes | None" = None, *, names: Names | None = None) -> "Axes":
    """Coefficients against the prior's strength, with the cross-validated loss if there is one."""
    order = np.argsort(result.strengths)
    strengths = result.strengths[order]
    values = np.hstack([leaf.reshape(len(order), -1) for leaf in leaves(result.params)])[order]
    shown = _chosen(
        result._catalogue or Catalogue.of(jax.tree.map(lambda leaf: leaf[0], result.params)), names
    )
    ax = _axes(ax, "strength of the prior", "coefficient")
    lines = ax.plot(strengths, values[:, shown])
    if strengths[0] > 0:
        ax.set_xscale("log")
    elif strengths[-1] > 0:
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0][0])
    entries = [(line, _text(result.labels[k])) for line, k in zip(lines, shown) if len(shown) <= 10]
    if result.cv_loss is not None and result.best_strength is not None:
        twin = ax.twinx()
        twin.set_ylabel("mean held-out nll")
        entries.append((twin.plot(strengths, result.cv_loss[order], "k--")[0], "held-out nll"))
        best = float(np.nanmin(result.cv_loss))
        simplest = float(result.cv_loss[order[-1]])
        _confine(twin, best, best + _WORSE * max(simplest - best, 1))
        entries.append((ax.axvline(result.best_strength, color="0.5", linestyle=":"), "best"))
    if entries:
        _legend_above(ax, *zip(*entries))
    return ax


def profile(fit: Fit, name: str, ax: "Axes | None" = None, *, level: float = 0.95) -> "Axes":
    """One parameter's profile likelihood, beside the parabola that its Wald interval assumes."""
    check_level(level)
    entry = one_entry(fit, name, "name")
    solution = fit._solution
    height = solution.scheme.critical_value(level)
    theta = np.union1d(spanning(fit, entry, 1.3 * height, _PROFILE_POINTS), solution.theta[entry])
    deviance = 2 * grids.profile(fit, {name: theta})
    wald = (theta - solution.theta[entry]) / solution.covariance.stderr(np.array([entry]))
    ax = _axes(ax, fit.labels[entry], "2 × rise in the loss")
    ax.locator_params("x", nbins=_LONG_TICKS)
    ax.plot(theta, deviance, label="profile")
    ax.plot(theta, wald**2, "--", label="Wald")
    ax.axhline(height**2, color="0.5", linestyle=":", label=f"{100 * level:g}% limit")
    ax.set_ylim(min(1.1 * float(np.nanmin(deviance)), 0), 1.8 * height**2)
    ax.legend()
    return ax


def contour(
    fit: Fit, a: str, b: str, ax: "Axes | None" = None, *, levels: Sequence[float] = (0.68, 0.95)
) -> "Axes":
    """Joint confidence regions for two parameters, from the likelihood profiled over the rest."""
    levels = sorted(np.atleast_1d(levels).tolist())
    for level in levels:
        check_level(level)
    entries = [one_entry(fit, a, "a"), one_entry(fit, b, "b")]
    if entries[0] == entries[1]:
        raise ValueError(f"A contour needs two parameters, but {a} and {b} are the same.")
    scheme = fit._solution.scheme
    covariance = fit._solution.covariance
    rises = np.array([scheme.joint_critical_value(level) / 2 for level in levels])
    # Each axis is found from one parameter's profile, which has a design effect of its own.
    gradients = (np.array(entries)[:, None] == np.arange(len(fit.names))) * 1.0
    joint = design_effects(covariance, gradients).mean()
    shares = [joint / design_effects(covariance, row[None])[0] for row in gradients]
    heights = _BEYOND * np.sqrt(2 * rises[-1] * np.array(shares))
    axes = [spanning(fit, entry, height, _CONTOUR_FITS) for entry, height in zip(entries, heights)]
    rise = grids.profile(fit, dict(zip((a, b), axes)))
    if np.isfinite(rise).all():  # a narrow valley would fall between the points of the grid
        spline = scipy.interpolate.RectBivariateSpline(*axes, rise)
        axes = [np.linspace(axis[0], axis[-1], _CONTOUR_POINTS) for axis in axes]
        rise = spline(*axes)
    ax = _axes(ax, *(fit.labels[entry] for entry in entries))
    ax.locator_params("x", nbins=_LONG_TICKS)
    (point,) = ax.plot(*fit._solution.theta[entries], "+", markersize=9, label="estimate")
    styles = np.resize(["-", "--", ":", "-."], len(levels)).tolist()
    ax.contour(*axes, rise.T, rises, colors=[point.get_color()], linestyles=styles)
    for level, style in zip(levels, styles):
        ax.plot([], [], style, color=point.get_color(), label=f"{100 * level:g}% region")
    _legend_above(ax)
    return ax


def estimates(
    fit: Fit,
    ax: "Axes | None" = None,
    *,
    level: float = 0.95,
    names: Names | None = None,
    intervals: tuple[PyTree, PyTree] | None = None,
) -> "Axes":
    """Estimates with Wald limits, or with `intervals` from a profile or a bootstrap."""
    layout = fit._solution.layout
    shown = _chosen(layout.catalogue, names)
    shown = shown[~layout.latent & ~layout.mirrored] if names is None else shown
    if len(shown) > _MOST_NAMES:
        raise ValueError(f"{len(shown):,} estimates are too many to label. Choose with `names=`.")
    limits = fit.conf_int(level) if intervals is None else intervals
    lower, upper = (
        np.concatenate([np.ravel(leaf) for leaf in leaves(side)])[shown] for side in limits
    )
    ax = _axes(ax, f"estimate and {100 * level:g}% interval", "parameter")
    rows = np.arange(len(shown))
    ax.axvline(0, color="0.8")
    ax.hlines(rows, lower, upper)
    ax.plot(fit._solution.theta[shown], rows, "o")
    _scale_to_show(ax, "x", np.fmax(np.abs(lower), np.abs(upper)))
    ax.set_yticks(rows, [_text(fit.labels[k]) for k in shown])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    return ax


def residuals(
    predictive: Predictive, ax: "Axes | None" = None, *, level: float = 0.95, seed: int = 0
) -> "Axes":
    """Quantile residuals against the Normal's, with a band that holds each at this `level`."""
    check_level(level)
    if not isinstance(predictive, Predictive):
        raise TypeError("`plot.residuals` takes the result of ml.predictive(fit, response).")
    found = predictive.residuals(seed)
    found = np.sort(found[~np.isnan(found)])
    ranks = np.arange(1, len(found) + 1)
    levels = np.array([[1 - level], [1], [1 + level]]) / 2
    lower, expected, upper = scipy.special.ndtri(
        scipy.special.betaincinv(ranks, ranks[::-1], levels)
    )
    ax = _axes(ax, "Normal quantile", "quantile residual")
    ax.fill_between(expected, lower, upper, color="0.85", label=f"{100 * level:g}% band")
    ax.plot(expected, found, ".", label="rows")
    ax.plot(expected, expected, color="0.5", linewidth=1)
    ax.legend()
    return ax


def posterior(posterior: Posterior, names: Names | None = None, ax: Any = None) -> Any:
    """A histogram of each parameter's draws, beside the Normal curve that the fit implies.

    For several parameters `ax` is an array of axes, and so is the result.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError("`plot.posterior` takes the result of ml.posterior(fit).")
    fit = posterior._fit
    layout = fit._solution.layout
    shown = _chosen(layout.catalogue, names)
    if names is None:
        is_estimated = ~layout.latent & ~layout.mirrored & ~layout.fixed
        shown = shown[is_estimated if is_estimated.any() else layout.latent]
    if len(shown) > _MOST_NAMES:
        raise ValueError(f"{len(shown):,} marginals are too many to show. Choose with `names=`.")
    if np.isnan(posterior._flat[0]).any():
        raise ValueError(f"There is nothing to show. {posterior.message}")
    panels = _panels(len(shown)) if ax is None else np.ravel(ax)
    if len(panels) != len(shown):
        raise ValueError(
            f"`ax` needs one Axes for each of {len(shown)} marginals, not {len(panels)}."
        )
    limits = posterior._limits(shown, _SHOWN_MASS).T
    for panel, entry, ends, stderr in zip(
        panels, shown, limits, fit._solution.covariance.stderr(shown)
    ):
        draws = posterior._flat[:, entry]
        counts, edges = np.histogram(draws, _BINS, tuple(ends))
        _axes(panel, fit.labels[entry], "density").locator_params("x", nbins=_LONG_TICKS - 1)
        panel.stairs(
            counts / len(draws) / np.diff(edges), edges, fill=True, alpha=0.4, label="posterior"
        )
        if stderr > 0:
            z = np.linspace(-1, 1, _CURVE_POINTS) * critical_value(_SHOWN_MASS)
            curve = np.exp(-(z**2) / 2) / (stderr * np.sqrt(2 * np.pi))
            panel.plot(fit._solution.theta[entry] + stderr * z, curve, "k--", label="fit")
    max(panels, key=lambda panel: len(panel.lines)).legend(fontsize="small")
    return panels[0] if len(panels) == 1 else panels


def _panels(count: int) -> np.ndarray:
    columns = min(count, _PANELS_ACROSS)
    rows = -(-count // columns)
    size = tuple(_PANEL_INCHES * [columns, rows])
    figure = _pyplot().figure(figsize=size, layout="constrained")
    return np.array([figure.add_subplot(rows, columns, k + 1) for k in range(count)])


def _chosen(catalogue: Catalogue, names: Names | None) -> Indices:
    return np.flatnonzero(catalogue.select(catalogue.leaves if names is None else names, "names"))


def _confine(ax: "Axes", least: float, most: float) -> None:
    """What lies beyond these heights runs off the axes, so that it does not flatten the rest."""
    low, high = ax.dataLim.intervaly
    if least < most and (low < least or high > most):
        scale = ax.yaxis.get_transform()
        ends = scale.transform(np.array([max(low, least), min(high, most)]))
        ax.set_ylim(
            *scale.inverted().transform(ends + ax.get_ymargin() * np.ptp(ends) * np.array([-1, 1]))
        )


def _scale_to_show(ax: "Axes", axis: str, values: Floats) -> None:
    """Logarithmic on both sides of zero, if on a linear scale the least of these would vanish."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if len(sizes) and (decades := np.log10(sizes.max()) - np.log10(sizes.min())) > _DECADES:
        linear = 10 ** np.floor(np.log10(sizes.min()))
        room = 2 * decades / _MOST_TICKS  # or the labels on either side of zero would overlap
        getattr(ax, f"set_{axis}scale")("symlog", linthresh=linear, linscale=room)
        getattr(ax, f"{axis}axis").get_major_locator().set_params(numticks=_MOST_TICKS)
        ax.autoscale(axis=axis)  # type: ignore[arg-type]


def _legend_above(ax: "Axes", *entries: Any) -> None:
    """For a picture that leaves no corner free."""
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 4}
    ax.legend(*entries, fontsize="small", frameon=False, **place)


def _text(label: Any) -> str:
    return str(label).replace("$", r"\$")  # or Matplotlib would read it as mathematics


def _axes(ax: "Axes | None", xlabel: Any, ylabel: Any) -> "Axes":
    if ax is None:
        ax = _pyplot().subplots(layout="constrained")[1]
    ax.set(xlabel=_text(xlabel), ylabel=_text(ylabel))
    return ax


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "ml.plot needs Matplotlib: install the extra, mleap-jax[plot]."
        ) from error
    return pyplot
