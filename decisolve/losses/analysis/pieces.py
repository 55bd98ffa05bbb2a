"""Each draw's loss as polynomials of a scalar action between knots, where it is piecewise quadratic at most."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from decisolve.arrays import Array
from decisolve.losses.analysis.switches import degrees, switches
from decisolve.losses.builder import subgraph
from decisolve.losses.evaluation import Inputs, evaluate
from decisolve.losses.graph import ACTION, CACHE_SIZE, Graph
from decisolve.losses.primitives import COMPARISONS, KINKS, STAIRS
from decisolve.losses.slopes import with_derivatives

MAX_KNOTS = 40


class Pieces(NamedTuple):
    """Every array ends in (problems, draws).

    Attributes:
        knots: (K, ...), rising. Where two coincide, the piece between them is the loss at that very point.
        blur: How far rounding may have moved each knot.
        terms: For each power of `action - origin`, its (K + 1, ...) coefficients.
    """

    knots: Array
    blur: Array
    terms: list[Array]


@lru_cache(CACHE_SIZE)
def has_pieces(graph: Graph) -> bool:
    """Whether the loss and its switches are at most quadratic between switches, of which there are few."""
    crossings = switches(graph)
    simple = all(degrees(crossings)[i] <= 2 and not crossings.steps[i].shape for i in crossings.outputs)
    few = 0 < len(crossings.outputs) <= MAX_KNOTS and not graph.action_ops & (STAIRS | {"eq", "sign"})
    return simple and few and degrees(graph)[graph.outputs[0]] <= 2


def find_pieces(graph: Graph, inputs: Inputs, anchor: Array, origin: Array, scale: Array) -> Pieces | None:
    """The pieces, or None if they are too many. `anchor` is an action near each draw's knots, and of their size."""
    data = {key: np.expand_dims(value, -3) if value.ndim else value for key, value in inputs.items()}
    knots, crossings = np.empty((0, *anchor.shape)), switches(graph)
    size = np.abs(anchor) + scale
    # Two jumps at one point may leave a value there that neither side has.
    keep_repeats = sum(step.op in COMPARISONS for step in graph.steps) > 1 or bool(graph.action_ops & KINKS)
    keep_repeats = keep_repeats and bool(graph.action_ops & COMPARISONS)
    # A switch comes after those that it is made of, so it is one polynomial on each piece found so far.
    for output in crossings.outputs:
        if degree := int(degrees(crossings)[output]):
            switch = with_derivatives(subgraph(crossings, (output,)), degree)
            knots = _with_roots(switch, data, knots, anchor, size, keep_repeats)
        if len(knots) > MAX_KNOTS:
            return None
    probes = _probes(knots, anchor, size)
    value, *slopes = evaluate(
        with_derivatives(graph, int(degrees(graph)[graph.outputs[0]])), {**data, ACTION: probes}, 3
    )
    terms, shift = [value], probes - origin
    if len(slopes) == 1:
        terms = [value - slopes[0] * shift, slopes[0]]
    elif slopes:
        turned = slopes[1] * shift
        terms = [value - (slopes[0] - 0.5 * turned) * shift, slopes[0] - turned, 0.5 * slopes[1]]
    return Pieces(knots, _blur(knots, size), [np.broadcast_to(term, probes.shape) for term in terms])


def _blur(knots: Array, size: Array) -> Array:
    return 2.0**-48 * (np.abs(knots) + size)


def _probes(knots: Array, anchor: Array, size: Array) -> Array:
    """An action within each piece."""
    if not len(knots):
        return anchor[None]
    first, last = knots[:1], knots[-1:]
    return np.concatenate([first - np.abs(first) - size, 0.5 * (knots[:-1] + knots[1:]), last + np.abs(last) + size])


def _with_roots(switch: Graph, data: Inputs, knots: Array, anchor: Array, size: Array, keep_repeats: bool) -> Array:
    edge = np.full((1, *anchor.shape), np.inf)
    lo, hi, probes = np.concatenate([-edge, knots]), np.concatenate([knots, edge]), _probes(knots, anchor, size)
    value, slope, *bend = evaluate(switch, {**data, ACTION: probes}, 3)
    roots = [probes - value / slope]
    if bend:
        # The roots of a parabola are accurate only when measured from near its vertex.
        vertex = probes - slope / bend[0]
        probes = np.where((vertex > lo) & (vertex < hi), vertex, probes)
        value, slope, _ = evaluate(switch, {**data, ACTION: probes}, 3)
        roots = _quadratic_roots(probes, value, slope, bend[0])
    rows: list[Array] = []
    for piece in range(len(lo)):
        previous = knots[piece - 1] if piece else None
        for root in (root[piece] for root in roots):
            slack = _blur(root, size) * (1 if keep_repeats and piece else -1)
            inside = (root >= lo[piece] - slack) & (root < hi[piece] - np.abs(slack))
            if inside.any():
                # A draw with no root here gets a knot that changes nothing.
                spare = (
                    previous
                    if previous is not None
                    else np.minimum(probes[piece], np.fmin.reduce([r[piece] for r in roots]))
                )
                spare = spare if previous is not None else np.where(np.isfinite(spare), spare, probes[piece])
                rows.append(previous := np.where(inside, np.maximum(root, lo[piece]), spare))
        rows += list(knots[piece : piece + 1])
    return np.stack(rows) if rows else knots


def _quadratic_roots(probes: Array, value: Any, slope: Any, bend: Any) -> list[Array]:
    """The lesser and the greater root; NaN or infinite where there is none."""
    half = -0.5 * (slope + np.copysign(np.sqrt(slope**2 - 2 * value * bend), slope))
    first, second = probes + value / half, probes + 2 * half / bend
    return [np.fmin(first, second), np.fmax(first, second)]
