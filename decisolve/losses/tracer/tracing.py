"""Turn a user's function into a graph: through symbols if it is written with NumPy and Python, else through jax."""

import operator
import traceback
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from decisolve.errors import DecisionError
from decisolve.losses.graph import Graph, Step, Untraceable
from decisolve.losses.tracer.copies import swapped
from decisolve.losses.tracer.jaxprs import replay
from decisolve.losses.tracer.stand_ins import Thorough, for_jax, for_symbols
from decisolve.losses.tracer.symbols import Recorder, Symbol, as_symbol

MAX_PATHS = 64

Path = tuple[list[tuple[int, bool]], int]


class Slot(NamedTuple):
    """What one input of a graph holds: `kind` is its dtype's; integers may be known to lie in range(limit)."""

    key: str
    shape: tuple[int, ...]
    kind: str = "f"
    limit: int = 0


def trace(function: Any, call: Callable[[Any, dict[str, Any]], Any], slots: list[Slot]) -> tuple[Graph, dict[str, Any]]:
    """The graph and constants of `call(function, inputs by key)`, by the first way that works. Else `Untraceable`."""
    reason = Untraceable("it cannot be traced")
    for way in (_on_symbols, _through_jax, partial(_on_symbols, thorough=True)):
        recorder = Recorder()
        try:
            with np.errstate(all="ignore"):
                output = way(function, call, recorder, partial(_inputs, recorder, slots))
            return recorder.finish_with_constants(output)
        except DecisionError:
            raise
        except Exception as error:
            reason = error if isinstance(error, Untraceable) else reason
            if _needs_numbers(error):
                raise Untraceable("it calls math or scipy.stats") from None
    raise reason


def _needs_numbers(error: Exception) -> bool:
    """Whether `math` or `scipy.stats` stopped the trace, as they would stop any other."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return str(error).startswith("must be real number") or any(name.startswith("scipy.stats") for name in modules)


def _inputs(recorder: Recorder, slots: list[Slot]) -> dict[str, Symbol]:
    """New symbols for each run, since a function may assign to the entries of its arguments."""
    found = {slot.key: Symbol(recorder, recorder.input(slot.key, slot.shape), slot.kind == "b") for slot in slots}
    return found | {slot.key: found[slot.key].as_whole(slot.limit) for slot in slots if slot.kind in "iu"}


def _through_jax(function: Any, call: Any, recorder: Recorder, inputs: Any) -> int:
    result = as_symbol(recorder, replay(partial(call, swapped(function, for_jax)), inputs()))
    return _guarded(result, _failures(recorder))


def _on_symbols(function: Any, call: Any, recorder: Recorder, inputs: Any, thorough: bool = False) -> int:
    """Run the function once for each way through its Python branches, and join what they return."""
    function = swapped(function, Thorough(recorder) if thorough else for_symbols)
    paths: list[Path] = []
    failures: list[Any] = []
    plans: list[list[bool]] = [[]]
    while plans:
        if len(paths) + len(plans) > MAX_PATHS:
            raise Untraceable(f"it has over {MAX_PATHS} paths through its branches; np.where has one")
        recorder.plan, recorder.path, recorder.needs = plans.pop(), {}, []
        result = as_symbol(recorder, call(function, inputs()))
        taken = list(recorder.path.values())
        plans += [[*taken[:i], False] for i in range(len(recorder.plan), len(taken))]
        paths.append((list(recorder.path.items()), result.index))
        failures += _failures(recorder)
    return _guarded(Symbol(recorder, _join(recorder, paths)), failures)


def _failures(recorder: Recorder) -> list[Any]:
    """Truths that mark the states at which the last run fails, whatever action leads there."""
    if not recorder.needs:
        return []
    answers = [Symbol(recorder, condition, True) == answer for condition, answer in recorder.path.items()]
    return [
        reduce(operator.and_, [each for each in answers if not each.on_action], np.any(~need))
        for need in recorder.needs
    ]


def _guarded(result: Any, failures: list[Any]) -> int:
    """The result, made NaN at each failure. The root is 0 or NaN, and unlike a NaN constant it has a range."""
    distinct = {failure.index: failure for failure in failures}.values()
    return (result + np.sqrt(0.0 - sum(distinct)) if distinct else result).index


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
