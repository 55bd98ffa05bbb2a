"""Changes that leave the best action where it is: a constant added to the loss, and a shift by its period."""

import math
from fractions import Fraction

import numpy as np

from decisolve.losses.analysis.separability import entry_spans
from decisolve.losses.analysis.switches import is_polynomial
from decisolve.losses.builder import subgraph
from decisolve.losses.evaluation import evaluate
from decisolve.losses.graph import CONSTANT
from decisolve.losses.loss import TracedLoss
from decisolve.losses.slopes import differentiate

WAVES = frozenset({"sin", "cos", "mod"})


def split_offset(loss: TracedLoss) -> tuple[TracedLoss, float]:
    """The loss without the constants that are added to it last, and their sum. A large one would drown a small gap."""
    graph, index, offset = loss.graph, loss.graph.outputs[0], 0.0
    while (step := graph.steps[index]).op in ("add", "sub"):
        left, right = (
            loss.constants.get(graph.steps[i].param) if graph.steps[i].op == "input" else None for i in step.args
        )
        if right is not None and np.isfinite(right):
            index, offset = step.args[0], offset + (right if step.op == "add" else -right)
        elif left is not None and np.isfinite(left) and step.op == "add":
            index, offset = step.args[1], offset + left
        else:
            break
    core = loss if index == graph.outputs[0] else TracedLoss(subgraph(graph, (index,)), loss.constants, loss.shape)
    return core, float(offset)


def period(loss: TracedLoss, entry: int = 0) -> float:
    """A period of the loss in an entry of the action that enters only through sin, cos and %; else inf."""
    graph = loss.graph
    if not graph.action_ops & WAVES:
        return np.inf
    spans = entry_spans(graph)
    reads = lambda i: ((spans[i][0] <= entry) & (entry <= spans[i][1])).any()
    periods, waiting = [], set(graph.outputs)
    while waiting:
        waiting.remove(index := max(waiting))
        step = graph.steps[index]
        if step.op == "input":
            return np.inf
        is_wave = step.op in WAVES and not any(graph.on_action[i] for i in step.args[1:])
        if not (is_wave and is_polynomial(graph, step.args[0], 1)):
            waiting.update(filter(reads, step.args))
            continue
        slope = differentiate(subgraph(graph, step.args[:1]), entry if loss.shape else None)
        parts = slope, subgraph(graph, step.args[1:])
        if not all(key.startswith(CONSTANT) for part in parts for key in part.inputs):
            return np.inf
        (rate,), lengths = (evaluate(part, loss.constants, 0) for part in parts)
        rate, length = np.broadcast_arrays(rate, (lengths or [2 * np.pi])[0])
        with np.errstate(all="ignore"):
            periods += np.abs(length / rate)[rate != 0].tolist()
    if not (periods and all(0 < each < np.inf for each in periods)):
        return np.inf
    ratios = [Fraction(each / periods[0]).limit_denominator(24) for each in periods]
    if not all(math.isclose(ratio, each / periods[0], rel_tol=1e-14) for ratio, each in zip(ratios, periods)):
        return np.inf
    return periods[0] * math.lcm(*(ratio.numerator for ratio in ratios))
