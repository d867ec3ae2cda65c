"""The solvers by their `route`. Their `name` is the value of `model.solver` that allows them."""

from __future__ import annotations

from latent_stream.solvers.base import Solver
from latent_stream.solvers.covariance import CovarianceSolver
from latent_stream.solvers.gram.column_solver import ColumnSolver
from latent_stream.solvers.gram.panel_solver import PanelSolver
from latent_stream.solvers.krylov.solver import StreamSolver

SOLVERS: dict[str, Solver] = {
    solver.route: solver
    for solver in (CovarianceSolver(), PanelSolver(), ColumnSolver(), StreamSolver())
}
