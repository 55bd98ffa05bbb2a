"""Read a user's loss: refuse the common mistakes, trace it, and check the trace against the function itself."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from decisolve.arrays import Array, Params, States, leaves, map_states
from decisolve.losses.black_box import BlackBox, Function, close, not_a_number, takes_arrays
from decisolve.losses.graph import ACTION, STATE, Untraceable, param_key, state_key
from decisolve.losses.loss import Loss, NumberOptionLoss, OptionLoss, TracedLoss, named_states
from decisolve.losses.mistakes import check_signature, names_randomness, refuse_randomness, surface_errors
from decisolve.losses.tracer.copies import with_own_arrays
from decisolve.losses.tracer.symbols import Text
from decisolve.losses.tracer.tracing import Slot, trace
from decisolve.spaces import Finite, Integers, Intervals, Space

PROBES = 6

# How Python's own numbers refuse an array's methods, and its `~`.
_NEEDS_ARRAYS = (AttributeError, DeprecationWarning)


def read_loss(
    function: Function, space: Space, states: States, params: Params | None = None, *, traced: bool = True
) -> Loss:
    """The loss as solvers use it, given example states and params. With `traced=False` it is only ever called."""
    params = params or {}
    check_signature(function, params)
    if traced and (plain := _without_jit(function)):
        with suppress(Exception):
            if (loss := read_loss(plain, space, states, params)).traced:
                return loss
    function = with_own_arrays(function)
    states, params = few_draws(states), {name: value[:1] for name, value in params.items()}
    read = partial(_read, states=states, params=params, traced=traced, suspect=names_randomness(function))
    if isinstance(space, Finite):
        if traced and (shared := _trace_numbers(function, space.options, states, params)):
            return shared
        fixed = [BlackBox(partial(_at_option, function, option), False) for option in space.options]
        return OptionLoss([read(box, Slot(ACTION, ()), np.zeros((1, 1))) for box in fixed])
    slot = _action_slot(space.shape, isinstance(space, Integers), space.lower, space.upper)
    return read(BlackBox(function, isinstance(space, Integers)), slot, probe_actions(space, states))


def agrees(loss: Loss, function: Function, space: Space, action: Array, states: States, params: Params) -> bool:
    """Whether `loss` still gives what the function does at `action`, on a few draws of the first problem."""
    if isinstance(loss, BlackBox) and not (loss.over_draws or loss.over_pairs):
        return True
    if loss.traced and (plain := _without_jit(function)):
        with suppress(Exception):
            if agrees(loss, plain, space, action, states, params):
                return True
    states, params = few_draws(states), {name: value[:1] for name, value in params.items()}
    function = with_own_arrays(function)
    if isinstance(space, Finite):
        function = partial(_at_option, function, space.options[int(action)])
    box, actions = BlackBox(function, isinstance(space, Integers)), action[None, None]
    return _reproduces(box, loss, actions, states, params)


def _trace_numbers(function: Function, options: tuple[Any, ...], states: States, params: Params) -> Loss | None:
    """One trace for a long list of numbers, if the loss treats them as numbers."""
    if len(options) <= 2 * PROBES or not all(isinstance(option, int | float | np.number) for option in options):
        return None
    numbers = np.array(options, dtype=np.float64)
    box = BlackBox(function, all(isinstance(option, int | np.integer) for option in options))
    actions = numbers[None, np.linspace(0, len(numbers) - 1, PROBES).astype(int)]
    with suppress(Exception):
        loss = _trace(function, _action_slot((), box.whole, numbers, numbers), states, params)
        if _reproduces(box, loss, actions, states, params):
            return NumberOptionLoss(loss, numbers)
    return None


def _without_jit(function: Function) -> Function | None:
    """The function inside `jax.jit`, which needs no compiling, rounds as its trace does and may ignore text."""
    return getattr(function, "__wrapped__", None) if isinstance(function, jax.stages.Wrapped) else None


def _action_slot(shape: tuple[int, ...], whole: bool, lower: Any, upper: Any) -> Slot:
    if not whole:
        return Slot(ACTION, shape)
    counts = lower is not None and upper is not None and np.min(lower) >= 0 and np.max(upper) < np.inf
    return Slot(ACTION, shape, "i", int(np.max(upper)) + 1 if counts else 0)


def _read(
    box: BlackBox, slot: Slot, actions: Array, states: States, params: Params, traced: bool, suspect: bool
) -> Loss:
    probes, reason = (actions, states, params), "its trace differs from the function"
    if suspect:
        # A rare random event needs many runs to show, which only a loss that names a source of them is worth.
        refuse_randomness(_as_it_runs(box, *probes), *probes, runs=50)
    try:
        loss = _trace(box.function, slot, states, params) if traced else None
    except Untraceable as error:
        loss, reason = None, str(error)
    if loss is not None and _reproduces(box, loss, *probes):
        return loss
    box = replace(box, reason=reason)
    # A function whose calls on arrays repeat its single calls neither fails nor draws random numbers.
    with suppress(Exception):
        if takes_arrays(fast := box.with_fastest_calls(*probes)):
            return fast
    box = _as_it_runs(box, *probes)
    surface_errors(box, *probes)
    refuse_randomness(box, *probes, runs=2)
    return box.with_fastest_calls(*probes)


def _trace(function: Function, action: Slot, states: States, params: Params) -> TracedLoss:
    data = named_states(states) | {param_key(name): value[:, None] for name, value in params.items()}
    # Text cannot be traced. It is left out, and stops only a loss that reads it.
    slots = [Slot(key, leaf.shape[2:], leaf.dtype.kind) for key, leaf in data.items() if leaf.dtype.kind in "biuf"]

    def call(function: Function, inputs: dict[str, Any]) -> Any:
        if isinstance(states, dict):
            state = {name: inputs.get(state_key(name), Text()) for name in states}
        else:
            state = inputs.get(STATE, Text())
        result = function(inputs[ACTION], state, **{name: inputs[param_key(name)] for name in params})
        if (found := getattr(result, "shape", ())) and result.size != 1:
            raise not_a_number(tuple(found), action.shape, map_states(lambda leaf: leaf.shape[2:], states))
        return result.reshape(()) if found else result

    graph, constants = trace(function, call, [action, *slots])
    if graph.steps[graph.outputs[0]].shape:
        raise Untraceable("it returns a list")
    return TracedLoss(graph, constants, action.shape)


def _at_option(function: Function, option: Any, _: Any, state: Any, /, **params: Any) -> Any:
    return function(option, state, **params)


def few_draws(states: States) -> States:
    count = leaves(states)[0].shape[1]
    picks = np.arange(PROBES) * (count - 1) // (PROBES - 1)
    return map_states(lambda leaf: np.asarray(leaf[:1])[:, picks], states)


def probe_actions(space: Space, states: States) -> Array:
    """An action for each probed draw: other draws, so that branches on both sides are met, and a few plain numbers."""
    numbers = next((leaf for leaf in leaves(states) if leaf.dtype.kind in "iuf"), np.ones(1)).ravel()
    seeds = np.concatenate([[0.3, 1.7], numbers[::-1][: PROBES * 8]])
    actions = np.resize(seeds, (1, PROBES, *space.shape))
    for bound, limit in ((space.lower, np.maximum), (space.upper, np.minimum)):
        if bound is not None:
            bound = np.asarray(bound, dtype=np.float64)
            actions = limit(actions, bound.flat[0] if space.batch_bounds() else bound)
    if isinstance(space, Intervals):
        actions.sort(axis=-1)
    return np.round(actions) if isinstance(space, Integers) else actions


def _reproduces(box: BlackBox, loss: Loss, actions: Array, states: States, params: Params) -> bool:
    """Whether the function gives what `loss` does, wherever both have a value."""
    found = loss.values(actions, states, params)

    def matches(form: BlackBox) -> bool:
        expected = form.values(actions, states, params)
        return close(found, expected) or (
            _outlasts(loss) and close(found, np.where(np.isinf(expected), found, expected))
        )

    try:
        if matches(box):
            return True
    except _NEEDS_ARRAYS:
        return matches(_as_it_runs(box, actions, states, params))
    except TypeError:
        pass  # Python's power of a negative number is complex, and some NumPy functions refuse that.
    # `~(a < x)` is logic on NumPy's numbers, as its author meant, but not on Python's.
    try:
        return matches(_converting(box, _as_numpy))
    except Exception:
        return False


def _outlasts(loss: Loss) -> bool:
    """Whether a trace has values where the function overflows, as `log(cosh(z))` and `log(1 + exp(z))` do."""
    parts = loss.options if isinstance(loss, OptionLoss) else [loss]
    graphs = [part.graph for part in parts if isinstance(part, TracedLoss)]
    return any(step.op in ("logcosh", "logaddexp") for graph in graphs for step in graph.steps)


def _as_it_runs(box: BlackBox, actions: Array, states: States, params: Params) -> BlackBox:
    """Hand over NumPy's or jax's numbers if Python's will not do, as in `(a > x).astype(float)` or `a.at[0]`."""
    for form in (box, _converting(box, _as_numpy), _converting(box, _as_jax)):
        try:
            form.values(actions, states, params)
        except _NEEDS_ARRAYS:
            continue
        except Exception:
            break
        return form
    return box


def _converting(box: BlackBox, convert: Callable[[Any], Any]) -> BlackBox:
    return replace(box, function=partial(_converted, box.function, convert))


def _converted(function: Function, convert: Callable[[Any], Any], action: Any, state: Any, /, **params: Any) -> Any:
    return function(convert(action), map_states(convert, state), **map_states(convert, params))


def _as_numpy(value: Any) -> Any:
    return np.array(value)[()] if type(value) in (bool, int, float) else value


def _as_jax(value: Any) -> Any:
    return jax.numpy.asarray(_as_numpy(value)) if np.asarray(value).dtype.kind in "biuf" else value
