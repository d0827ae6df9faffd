"""Imports point one way, as docs/architecture.md says."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import mleap_jax

SOURCE = Path(mleap_jax.__file__).parent
LAYERS = [
    "archives common caches migrations plan progress tables",
    "matrices",
    "alignment memory linalg sparse trees",
    "closed_form constraints names data tracing",
    "atoms datasets labels rules",
    "functions screening",
    "summation",
    "fields model parameters priors splines",
    "execution",
    "structure",
    "objective",
    "curvature",
    "solvers verdict",
    "latent",
    "fitting",
    "inference verification",
    "estimators plot",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def test_no_import_points_up_or_sideways():
    edges = set()
    for path in SOURCE.rglob("[!_]*.py"):
        parts = path.relative_to(SOURCE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                package = ".".join(["mleap_jax", *parts[:-1]])
                target = resolve_name(
                    "." * node.level + (node.module or node.names[0].name), package
                )
                edges.add((parts[0], target.split(".")[1]))
    assert ("fitting", "objective") in edges
    assert {(a, b) for a, b in edges if a != b and HEIGHT[a] <= HEIGHT[b]} == set()
