"""The public description of each solver."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import NoReturn, TypeGuard

from ..common import PyTree, whole_number
from .optimizers import Transformation

Callback = Callable[[int, PyTree, float], object]


@dataclass(frozen=True, kw_only=True)
class _StepLimited:
    max_steps: int | None = None

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            whole_number("max_steps", self.max_steps, least=0)


class Newton(_StepLimited):
    """A trust region on the exact Hessian.

    `max_steps=None` allows 20,000 steps on a small problem, and down to 300 on a large one.
    """


class LBFGS(_StepLimited):
    """Limited-memory BFGS, for too many parameters to form a Hessian.

    `max_steps=None` allows 20,000 evaluations.
    """


@dataclass(frozen=True)
class GD:
    """Full-batch gradient descent.

    With an Optax `optimizer`, exactly `steps` steps of it (1,000 by default). Without one,
    accelerated steps with their own scaling and size, until done or for `steps` (100,000).
    """

    optimizer: Transformation | None = None
    _: KW_ONLY
    steps: int | None = None

    def __post_init__(self) -> None:
        _check_optimizer(self.optimizer)
        if self.steps is not None:
            whole_number("steps", self.steps, least=0)


@dataclass(frozen=True)
class SGD:
    """Gradient descent on shuffled minibatches.

    With an Optax `optimizer`, exactly `epochs` epochs of it (100 by default). Without one,
    variance-reduced steps with their own scaling and size, until done or for `epochs` (5,000).
    `checkpoint` names a file from which a killed run resumes.

    `validation` is held-out data, whose mean `nll` is recorded after each epoch. With `patience`
    the run stops once that has not improved for so many epochs, and returns the best epoch's
    parameters. `callback(epoch, params, loss)` stops it by returning true.
    """

    optimizer: Transformation | None = None
    _: KW_ONLY
    batch_size: int = 128
    epochs: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    validation: PyTree = field(default=None, repr=False, compare=False)
    patience: int | None = None
    callback: Callback | None = None

    def __post_init__(self) -> None:
        _check_optimizer(self.optimizer)
        whole_number("batch_size", self.batch_size)
        if self.epochs is not None:
            whole_number("epochs", self.epochs, least=0)
        if self.patience is not None:
            whole_number("patience", self.patience)
            if self.validation is None:
                raise ValueError(
                    "`patience` waits for the held-out loss, so it needs `validation`."
                )
        if not (self.callback is None or callable(self.callback)):
            raise TypeError(
                f"`callback` must be a function of (epoch, params, loss), not {self.callback!r}."
            )

    @property
    def _is_watched(self) -> bool:
        return self.validation is not None or self.callback is not None


@dataclass(frozen=True)
class NotStored:
    """In a stored fit's solver, the place of code or of held-out rows."""

    @staticmethod
    def refuse(*args: object, **options: object) -> NoReturn:
        raise ValueError(
            "The optimiser, callback or validation set was not stored with its fit. Make a new "
            "ml.GD or ml.SGD."
        )

    init = update = __call__ = refuse


Solver = Newton | LBFGS | GD | SGD


def is_optax_sgd(solver: object) -> TypeGuard[SGD]:
    """It asks for few gradients of all the rows, and for no Hessian unless it arrives."""
    return isinstance(solver, SGD) and solver.optimizer is not None


def _check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an Optax optimiser such as optax.sgd(0.01), not {optimizer!r}."
        )
