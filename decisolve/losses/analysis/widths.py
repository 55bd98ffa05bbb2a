"""An interval's width is never negative, which the ranges of its two ends cannot show.

Over a box of ends, `d - c` runs far below 0 wherever the box meets the line c = d, and that line has no end. Writing
`max(d - c, 0)` instead changes the loss of no interval, and lets such a box be ruled out.
"""

import numpy as np

from decisolve.arrays import Params
from decisolve.losses.analysis.switches import is_polynomial
from decisolve.losses.builder import Builder, subgraph
from decisolve.losses.evaluation import evaluate
from decisolve.losses.graph import ACTION, Graph
from decisolve.losses.loss import TracedLoss
from decisolve.losses.primitives import CURVES
from decisolve.losses.slopes import with_slopes


def with_proper_widths(loss: TracedLoss, params: Params, positive: bool) -> TracedLoss:
    """The loss with each difference of ordered ends held on its side of 0; if they are `positive`, each ratio of 1."""
    graph, inputs, builder = loss.graph, loss.inputs({}, params), Builder()
    moved: list[int] = []
    for step, on_action in zip(graph.steps, graph.on_action):
        index = builder.add(step._replace(args=tuple(moved[i] for i in step.args)))
        is_ratio = step.op == "div" and positive and all(_is_end(graph, i) for i in step.args)
        if (
            on_action
            and (step.op == "sub" or is_ratio)
            and (order := _order(graph, step.args[0], step.args[1], inputs))
        ):
            index = builder.apply("max" if order > 0 else "min", index, builder.literal(float(is_ratio)))
        moved.append(index)
    return TracedLoss(builder.finish([moved[graph.outputs[0]]]), loss.constants, loss.shape)


def _is_end(graph: Graph, index: int) -> bool:
    step = graph.steps[index]
    return step.op == "take" and all(graph.steps[i].param == ACTION for i in step.args)


def _order(graph: Graph, first: int, second: int, inputs: dict[str, np.ndarray]) -> int:
    """1 if the first step is at least the second for every interval, -1 if at most, and 0 if that is not known."""
    p, q = graph.steps[first], graph.steps[second]
    if graph.on_state[first] or graph.on_state[second] or p.shape != q.shape:
        return 0
    if p.op == q.op and p.op in CURVES and CURVES[p.op].turn == -np.inf and not CURVES[p.op].wild:
        return _order(graph, p.args[0], q.args[0], inputs)
    if not (is_polynomial(graph, first, 1) and is_polynomial(graph, second, 1)):
        return 0
    with np.errstate(all="ignore"):
        found = evaluate(with_slopes(subgraph(graph, (first, second)), (2,)), inputs | {ACTION: np.zeros((2, 1, 1))}, 2)
        at_zero, by_left, by_right = (found[i] - found[i + 1] for i in (0, 2, 4))
        is_width = np.all(at_zero == 0) and np.all(by_left == -by_right)
    return int(np.all(by_right > 0)) - int(np.all(by_right < 0)) if is_width else 0
