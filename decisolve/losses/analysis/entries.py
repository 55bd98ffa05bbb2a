"""Each entry's own part of a separable loss, as a graph of scalars.

Whatever does not depend on the action becomes an input, so entries that are alike share one graph, and every cache.
"""

import math
from functools import lru_cache, partial, reduce

import numpy as np

from decisolve.losses.analysis.separability import entry_spans
from decisolve.losses.builder import Builder, subgraph
from decisolve.losses.graph import ACTION, CACHE_SIZE, CONSTANT, PARAM, STATE, Graph, state_key

# One number of a step: the step, and a place in its shape.
Element = tuple[int, tuple[int, ...]]

# For each input's name: its kind, the output of the data graph that holds it, and its place in that.
Reads = dict[str, tuple[str, int, tuple[int, ...]]]


@lru_cache(CACHE_SIZE // 8)
def entry_graphs(graph: Graph) -> tuple[Graph, list[tuple[Graph, Reads]]]:
    """A graph of the data that the entries read, and for each entry its graph and what it reads."""
    data = sorted({i for step, moves in zip(graph.steps, graph.on_action) if moves for i in step.args})
    data = [i for i in data if not graph.on_action[i]]
    outputs = {index: output for output, index in enumerate(data)}
    entries = [_Entry(graph, entry, outputs).finish() for entry in range(math.prod(graph.inputs[ACTION]))]
    return subgraph(graph, tuple(data)), entries


class _Entry:
    def __init__(self, graph: Graph, entry: int, outputs: dict[int, int]) -> None:
        self.graph, self.entry, self.outputs, self.spans = graph, entry, outputs, entry_spans(graph)
        self.builder = Builder(fold=True)
        self.reads: Reads = {}

    def finish(self) -> tuple[Graph, Reads]:
        # A loss written as a long Python sum is too deep for recursion, so the elements are listed first.
        root: Element = (self.graph.outputs[0], ())
        arguments: dict[Element, list[Element]] = {}
        waiting = [root]
        while waiting:
            if (element := waiting.pop()) not in arguments:
                arguments[element] = self._arguments(*element) if self._is_needed(*element) else []
                waiting += arguments[element]
        built: dict[Element, int] = {}
        for element in sorted(arguments):
            built[element] = self._build(*element, [built[each] for each in arguments[element]])
        return self.builder.finish([built[root]]), self.reads

    def _is_needed(self, index: int, place: tuple[int, ...]) -> bool:
        """Whether an element of a step that the action passes through reads this entry, or none."""
        first, last = (end[place] for end in self.spans[index])
        return self.graph.on_action[index] and bool(first <= self.entry <= last or last < 0)

    def _arguments(self, index: int, place: tuple[int, ...]) -> list[Element]:
        steps, step = self.graph.steps, self.graph.steps[index]
        broadcast = lambda i, at: (i, tuple(p % n for p, n in zip(at[len(at) - len(steps[i].shape) :], steps[i].shape)))
        if step.op == "take":
            position = step.positions.reshape(step.shape)[place]
            for source in step.args:
                if position < (size := math.prod(steps[source].shape)):
                    return [(source, tuple(map(int, np.unravel_index(position, steps[source].shape))))]
                position -= size
        if step.op not in ("sum", "dot"):
            return [broadcast(i, place) for i in step.args]
        # The terms of other entries are left out, without visiting each.
        shape, kept = np.broadcast_shapes(*(steps[i].shape for i in step.args)), iter(place)
        pick = tuple(slice(None) if axis in step.param else next(kept) for axis in range(len(shape)))
        first, last = ([np.broadcast_to(self.spans[i][end], shape)[pick] for i in step.args] for end in (0, 1))
        first, last = np.min(first, axis=0), np.max(last, axis=0)
        counts = (last < 0) | ((first <= self.entry) & (self.entry <= last))
        terms = np.indices(shape)[(slice(None), *pick)][:, counts].T.tolist()
        return [broadcast(i, tuple(term)) for term in terms for i in step.args]

    def _build(self, index: int, place: tuple[int, ...], args: list[int]) -> int:
        graph, builder, step = self.graph, self.builder, self.graph.steps[index]
        if not graph.on_action[index]:
            is_param = any(key.startswith(PARAM) for key in subgraph(graph, (index,)).inputs)
            kind, name = STATE if graph.on_state[index] else PARAM if is_param else CONSTANT, str(len(self.reads))
            self.reads[name] = kind, self.outputs[index], place
            return builder.input(state_key(name) if kind == STATE else f"{kind} {name}", ())
        if not self._is_needed(index, place):
            return builder.literal(0.0)
        if step.op == "input":
            return builder.input(ACTION, ())
        if step.elementwise:
            return builder.apply(step.op, *args, param=step.param)
        terms = [builder.apply("mul", *pair) for pair in zip(args[::2], args[1::2])] if step.op == "dot" else args
        return reduce(partial(builder.apply, "add"), terms or [builder.literal(0.0)])
