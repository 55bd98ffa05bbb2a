"""The quantities through which the state reaches the action, such as `mu + tau * z` in `abs(a - (mu + tau * z))`."""

from functools import lru_cache

from decisolve.losses.builder import Builder, subgraph
from decisolve.losses.graph import CACHE_SIZE, Graph, state_key


@lru_cache(CACHE_SIZE)
def split_features(graph: Graph) -> tuple[Graph, Graph]:
    """A graph of the features, and the loss with feature i as its state named "i"."""
    read = {i for step, moves in zip(graph.steps, graph.on_action) if moves for i in step.args} | set(graph.outputs)
    features = tuple(i for i in sorted(read) if graph.on_state[i] and not graph.on_action[i])
    builder = Builder()
    inputs = {i: builder.input(state_key(str(place)), graph.steps[i].shape) for place, i in enumerate(features)}
    moved = builder.copy(graph, inputs)
    return subgraph(graph, features), builder.finish(moved[i] for i in graph.outputs)
