"""Where a scalar action meets the state, which tells a search the action's units."""

from functools import lru_cache

from decisolve.losses.analysis.switches import is_polynomial
from decisolve.losses.builder import Builder
from decisolve.losses.graph import ACTION, CACHE_SIZE, STATE, Graph
from decisolve.losses.primitives import COMPARISONS
from decisolve.losses.slopes import with_slopes


@lru_cache(CACHE_SIZE)
def meeting_point(graph: Graph) -> Graph | None:
    """A graph of the action at which the loss's first difference between action and state is 0, such as `a / 1000 - x`.

    None if there is no such difference, or if it is plainly `a - x`.
    """
    mixed = (i for i in range(len(graph.steps)) if graph.on_action[i] and graph.on_state[i])
    step = graph.steps[index := next(mixed, graph.outputs[0])]
    is_difference = step.op in ("add", "sub", "max", "min", *COMPARISONS) and graph.on_state[index]
    if graph.inputs.get(ACTION) != () or step.shape or not is_difference:
        return None
    has_one_state = sum(key.startswith(STATE) for key in graph.inputs) == 1
    is_plain = has_one_state and step.op != "add" and all(graph.steps[i].op == "input" for i in step.args)
    if is_plain or not all(is_polynomial(graph, i, 1) for i in step.args):
        return None
    builder = Builder()
    moved = builder.copy(graph)
    difference = builder.apply("add" if step.op == "add" else "sub", *(moved[i] for i in step.args))
    line = with_slopes(builder.finish([difference]), ())
    at_zero = {i: builder.literal(0.0) for i, each in enumerate(line.steps) if each.param == ACTION}
    moved = builder.copy(line, at_zero)
    value, slope = (moved[i] for i in line.outputs)
    return builder.finish([builder.apply("div", builder.apply("neg", value), slope)])
