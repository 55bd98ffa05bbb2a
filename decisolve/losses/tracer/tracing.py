"""Turn a user's function into a graph: through symbols if it is written with NumPy and Python, else through jax."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from decisolve.errors import DecisionError
from decisolve.losses.graph import Graph, Step, Untraceable
from decisolve.losses.tracer.jaxprs import replay
from decisolve.losses.tracer.stand_ins import for_jax, for_symbols
from decisolve.losses.tracer.symbols import Recorder, Symbol, as_symbol

MAX_PATHS = 64

Path = tuple[list[tuple[int, bool]], int]


class Slot(NamedTuple):
    """What one input of a graph holds."""

    key: str
    shape: tuple[int, ...]
    boolean: bool = False


def trace(function: Any, call: Callable[[Any, dict[str, Any]], Any], slots: list[Slot]) -> tuple[Graph, dict[str, Any]]:
    """The graph and constants of `call(function, inputs by key)`. Raises whatever stopped it."""
    recorder = Recorder()
    # Each run gets new symbols, since a function may assign to the entries of its arguments.
    inputs = lambda: {slot.key: Symbol(recorder, recorder.input(slot.key, slot.shape), slot.boolean) for slot in slots}
    try:
        with np.errstate(all="ignore"):
            stand_in = for_symbols(function)
            output = _join(recorder, _every_path(recorder, lambda: call(stand_in, inputs())))
    except DecisionError:
        raise
    except Exception as error:
        try:
            output = as_symbol(recorder, replay(partial(call, for_jax(function)), inputs())).index
        except (TypeError, ValueError, IndexError) as second:
            raise (error if isinstance(error, Untraceable) else second) from None
    return recorder.finish_with_constants(output)


def _every_path(recorder: Recorder, call: Callable[[], Any]) -> list[Path]:
    """Run `call` once for each way through its Python branches."""
    paths: list[Path] = []
    plans: list[list[bool]] = [[]]
    while plans:
        if len(paths) + len(plans) > MAX_PATHS:
            raise Untraceable(f"it has over {MAX_PATHS} paths through its branches; np.where has one")
        recorder.plan, recorder.path = plans.pop(), {}
        result = as_symbol(recorder, call())
        taken = list(recorder.path.values())
        plans += [[*taken[:i], False] for i in range(len(recorder.plan), len(taken))]
        paths.append((list(recorder.path.items()), result.index))
    return paths


def _join(recorder: Recorder, paths: list[Path], depth: int = 0) -> int:
    if len(paths) == 1:
        return paths[0][1]
    if len({decisions[depth][0] for decisions, _ in paths}) > 1:
        raise Untraceable("it asks different questions on each run")
    yes, no = (_join(recorder, [path for path in paths if path[0][depth][1] == side], depth + 1) for side in (1, 0))
    return _branch(recorder, paths[0][0][depth][0], yes, no)


def _branch(recorder: Recorder, condition: int, yes: int, no: int) -> int:
    """Branch as early as possible: `max(p, q) + r` runs as two sums, but is to be read as one maximum."""
    first, second = recorder.steps[yes], recorder.steps[no]
    differing = [i for i, (p, q) in enumerate(zip(first.args, second.args)) if p != q]
    is_max = set(recorder.steps[condition].args) == {yes, no}
    if is_max or len(differing) != 1 or not first.elementwise or _signature(first) != _signature(second):
        return recorder.apply("where", condition, yes, no)
    args = list(first.args)
    args[differing[0]] = _branch(recorder, condition, first.args[differing[0]], second.args[differing[0]])
    return recorder.apply(first.op, *args, param=first.param)


def _signature(step: Step) -> tuple[Any, ...]:
    return step.op, step.shape, step.param
