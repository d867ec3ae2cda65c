"""Loading a fit's labels within the budget, or naming a budget that holds them and the fit."""

from __future__ import annotations

from latent_stream.config import Config
from latent_stream.engine.budget import refuse
from latent_stream.engine.resources import Resources
from latent_stream.inputs.assembly import training_inputs
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.outline import label_bytes, outline
from latent_stream.inputs.training_samples import LeftOut
from latent_stream.io.source import Source
from latent_stream.planning.label_budget import REMEDY, label_room, load_within
from latent_stream.planning.planner import has_plan
from latent_stream.solvers.shape import Shape


def inputs_within_budget(
    config: Config,
    x: Source,
    y: Source | None,
    resources: Resources,
    left_out: LeftOut | None = None,
    *,
    gathers: bool = False,
) -> Inputs:
    """A fit's inputs, or a refusal with a budget that holds both the labels and the fit."""
    inputs = load_within(resources, lambda: training_inputs(config, x, y, left_out))
    if inputs is None:
        # The labels did not fit, so the budget to suggest is estimated from the sizes alone.
        shape = Shape(outline(config, x, y or x, label_room(resources)), config, gathers).at_most
        more = label_bytes(config, x, y or x, shape.inputs)
        refuse(resources, lambda own: has_plan(shape, own), REMEDY, more=more)
    return inputs
