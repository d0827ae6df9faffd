"""Pictures of results. Each function takes an optional Matplotlib `ax`, and returns the `ax`."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jax.tree import leaves
from numpy.typing import ArrayLike

from .common import Indices, PyTree, check_level, critical_value, full_precision
from .fitting.path import Path
from .fitting.result import Fit
from .inference.profiles import traced_profile
from .names import Names, select

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["curve", "error_curve", "estimates", "history", "path", "profile"]

_MOST_NAMES = 40


def curve(
    fitted: Any,
    x: Any,
    y: ArrayLike,
    ax: "Axes | None" = None,
    *,
    predict: Any = None,
    label: str = "fit",
) -> "Axes":
    """A fitted curve over the data, for an estimator or for a `Fit` with `predict(params, x)`."""
    points = np.asarray(x, float).reshape(len(x), -1)
    if points.shape[1] != 1:
        raise ValueError(f"A curve needs one column of `x`, not {points.shape[1]}.")
    if predict is None and isinstance(fitted, Fit):
        raise TypeError("A `Fit` has no curve of its own. Pass predict=lambda params, x: ...")
    grid = np.linspace(points.min(), points.max(), 400)
    if predict is not None:
        values = predict(fitted.params, grid)
    elif hasattr(x, "columns"):
        values = fitted.predict(type(x)({x.columns[0]: grid}))
    else:
        values = fitted.predict(grid[:, None])
    ax = _axes(
        ax,
        getattr(x, "columns", [getattr(x, "name", None) or "x"])[0],
        getattr(y, "name", None) or "y",
    )
    if not ax.collections:
        ax.scatter(points, y, s=14, color="0.55", label="data")
    ax.plot(grid, values, label=_text(label))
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
        if fit.model.latent is not None:
            raise ValueError("With latent variables `reference` must be a `Fit`, not parameters.")
        with full_precision():
            losses = losses - float(fit.model.loss(reference, fit.data, fit.weights))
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
    ax.legend()
    return ax


def error_curve(errors: Any, ax: "Axes | None" = None) -> "Axes":
    """Training and test error against degree, from `ml.error_curve`."""
    ax = _axes(ax, "degree", "mean squared error")
    ax.semilogy(errors.degrees, errors.train, "o-", label="training")
    ax.semilogy(errors.degrees, errors.test, "o-", label="test")
    ax.axvline(errors.best_degree, color="0.5", linestyle=":", label="least test error")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.legend()
    return ax


def path(result: Path, ax: "Axes | None" = None, *, names: Names | None = None) -> "Axes":
    """Coefficients against the prior's strength, with the cross-validated loss if there is one."""
    order = np.argsort(result.strengths)
    strengths = result.strengths[order]
    values = np.hstack([leaf.reshape(len(order), -1) for leaf in leaves(result.params)])[order]
    shown = _chosen(result.names, names)
    ax = _axes(ax, "strength of the prior", "coefficient")
    lines = ax.plot(strengths, values[:, shown])
    if strengths[0] > 0:
        ax.set_xscale("log")
    elif strengths[-1] > 0:
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0][0])
    entries = [(line, _text(result.names[k])) for line, k in zip(lines, shown) if len(shown) <= 10]
    if result.cv_loss is not None and result.best_strength is not None:
        twin = ax.twinx()
        twin.set_ylabel("mean held-out nll")
        entries.append((twin.plot(strengths, result.cv_loss[order], "k--")[0], "held-out nll"))
        entries.append((ax.axvline(result.best_strength, color="0.5", linestyle=":"), "best"))
    if entries:
        ax.legend(
            *zip(*entries),
            fontsize="small",
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            ncols=4,
            frameon=False,
        )
    return ax


def profile(fit: Fit, name: str, ax: "Axes | None" = None, *, level: float = 0.95) -> "Axes":
    """One parameter's profile likelihood, beside the parabola that its Wald interval assumes."""
    check_level(level)
    entries = np.flatnonzero(select(name, fit.names, "name") & ~fit._solution.layout.fixed)
    if len(entries) != 1:
        raise ValueError(f"`name` must name one free entry, such as 'beta[0]', not {name!r}.")
    height = critical_value(level)
    ax = _axes(ax, name, "2 × rise in the loss")
    theta, deviance = traced_profile(fit, entries[0], 1.3 * height)
    wald = (theta - fit._solution.theta[entries]) / fit._solution.covariance.stderr(entries)
    ax.plot(theta, deviance, label="profile")
    ax.plot(theta, wald**2, "--", label="Wald")
    ax.axhline(height**2, color="0.5", linestyle=":", label=f"{100 * level:g}% limit")
    ax.set_ylim(min(1.1 * deviance.min(), 0), 1.8 * height**2)
    ax.legend()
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
    shown = _chosen(fit.names, names)
    shown = shown[~fit._solution.layout.latent] if names is None else shown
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
    ax.set_yticks(rows, [_text(fit.names[k]) for k in shown])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    return ax


def _chosen(all_names: tuple[str, ...], names: Names | None) -> Indices:
    return (
        np.arange(len(all_names))
        if names is None
        else np.flatnonzero(select(names, all_names, "names"))
    )


def _text(label: Any) -> str:
    return str(label).replace("$", r"\$")  # or Matplotlib would read it as mathematics


def _axes(ax: "Axes | None", xlabel: Any, ylabel: Any) -> "Axes":
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError(
                "ml.plot needs Matplotlib: install the extra, mleap-jax[plot]."
            ) from error
        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(xlabel=_text(xlabel), ylabel=_text(ylabel))
    return ax
