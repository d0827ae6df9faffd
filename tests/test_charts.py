"""A chart's slopes and its bend, beside finite differences."""

from dataclasses import replace

import numpy as np
import pytest

import mleap_jax as ml
from mleap_jax.latent.charts import Chart

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("is_linear", [False, True])
def test_the_frame_and_the_turning_are_derivatives_of_the_point(is_linear):
    init = {"b": 0.0, "cov": np.tile(np.eye(3), (2, 1, 1))}
    model = ml.Model(
        lambda p, y: (p["b"] - y) ** 2 + ((p["cov"] - np.eye(3)) ** 2).sum(),
        constraints={"cov": ml.positive_definite},
    )
    fit = ml.fit(model, init, [1.0])
    origin, slopes, gradient, step = np.random.default_rng(0).normal(size=(4, 13))
    chart = replace(Chart.at(origin, fit._solution.layout).aligned(slopes), is_linear=is_linear)

    def differences(function, at):
        return np.array([function(at + h) - function(at - h) for h in 1e-6 * np.eye(13)]).T / 2e-6

    np.testing.assert_allclose(chart.point(1e-14 * step), origin, atol=1e-12)
    np.testing.assert_allclose(chart.frame(step), differences(chart.point, step), 1e-6, 1e-6)
    bend = differences(lambda step: gradient @ chart.frame(step), 0 * step)
    np.testing.assert_allclose(chart.turning(gradient), bend, atol=1e-6)
