"""Read a user's loss: refuse the common mistakes, trace it, and check the trace against the function itself."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from decisolve.arrays import Array, Params, States, leaves, map_states
from decisolve.errors import DecisionError
from decisolve.losses.black_box import BlackBox, Function, not_a_number
from decisolve.losses.graph import ACTION, STATE, Untraceable
from decisolve.losses.loss import Loss, NumberOptionLoss, OptionLoss, TracedLoss, named_states, param_key, state_key
from decisolve.losses.tracer.stand_ins import with_own_arrays
from decisolve.losses.tracer.tracing import Slot, trace
from decisolve.spaces import Finite, Integers, Intervals, Space

PROBES = 6

_ACTION_NAMES = re.compile(
    r"a|act|actions?|decision|choice|option|bid|order|stock|guess|forecast|est|estimat\w+|\w*_?hat|\w+_est|(\w+_)?pred\w*"
)
_STATE_NAMES = re.compile(
    r"x|y|p|mu|th|theta|lam|sigma|states?|draw|sample|truth|true\w*|\w+_true|actual|outcome|obs\w*|param\w*|demand"
)
_RANDOM_NAMES = frozenset(
    {"random", "rand", "randn", "randint", "rng", "default_rng", "rvs", "choice", "uniform", "integers", "binomial"}
)


def read_loss(
    function: Function, space: Space, states: States, params: Params | None = None, *, traced: bool = True
) -> Loss:
    """The loss as solvers use it, given example states and params. With `traced=False` it is only ever called."""
    params = params or {}
    _check_signature(function, params)
    if traced and (plain := _without_jit(function)):
        with suppress(Exception):
            if (loss := read_loss(plain, space, states, params)).traced:
                return loss
    function = with_own_arrays(function)
    states, params = few_draws(states), {name: value[:1] for name, value in params.items()}
    # A rare random event needs many repeats to show, which only a loss that names a source of them is worth.
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    read = partial(_read, states=states, params=params, traced=traced, repeats=50 if _RANDOM_NAMES & {*names} else 0)
    if isinstance(space, Finite):
        if traced and (shared := _trace_numbers(function, space.options, states, params)):
            return shared
        fixed = [BlackBox(partial(_at_option, function, option), False) for option in space.options]
        return OptionLoss([read(box, np.zeros((1, 1))) for box in fixed])
    return read(BlackBox(function, isinstance(space, Integers)), probe_actions(space, states))


def agrees(loss: Loss, function: Function, space: Space, action: Array, states: States, params: Params) -> bool:
    """Whether `loss` still gives what the function does at `action`, on a few draws of the first problem."""
    if loss.traced and (plain := _without_jit(function)):
        with suppress(Exception):
            if agrees(loss, plain, space, action, states, params):
                return True
    states, params = few_draws(states), {name: value[:1] for name, value in params.items()}
    function = with_own_arrays(function)
    if isinstance(space, Finite):
        function = partial(_at_option, function, space.options[int(action)])
    box, actions = BlackBox(function, isinstance(space, Integers)), action[None, None]
    return _reproduces(box, loss.values(actions, states, params), actions, states, params)


def _trace_numbers(function: Function, options: tuple[Any, ...], states: States, params: Params) -> Loss | None:
    """One trace for a long list of numbers, if the loss treats them as numbers."""
    if len(options) <= 2 * PROBES or not all(isinstance(option, int | float | np.number) for option in options):
        return None
    numbers = np.array(options, dtype=np.float64)
    box = BlackBox(function, all(isinstance(option, int | np.integer) for option in options))
    actions = numbers[None, np.linspace(0, len(numbers) - 1, PROBES).astype(int)]
    with suppress(Exception):
        loss = _trace(function, (), states, params)
        if _reproduces(box, loss.values(actions, states, params), actions, states, params):
            return NumberOptionLoss(loss, numbers)
    return None


def _without_jit(function: Function) -> Function | None:
    """The function inside `jax.jit`, which needs no compiling, rounds as its trace does and may ignore text."""
    return getattr(function, "__wrapped__", None) if isinstance(function, jax.stages.Wrapped) else None


def _read(box: BlackBox, actions: Array, states: States, params: Params, traced: bool, repeats: int) -> Loss:
    shape, reason = actions.shape[2:], "its trace differs from the function"
    _refuse_randomness(box, actions, states, params, repeats)
    try:
        loss = _trace(box.function, shape, states, params) if traced else None
    except DecisionError:
        raise
    except Exception as error:
        loss, reason = None, str(error) if isinstance(error, Untraceable) else "it cannot be traced"
    if loss is not None and _reproduces(box, loss.values(actions, states, params), actions, states, params):
        return loss
    _surface_errors(box, actions, states, params)
    _refuse_randomness(box, actions, states, params, 3)
    return _with_fastest_call(replace(box, reason=reason), actions, states, params)


def _trace(function: Function, shape: tuple[int, ...], states: States, params: Params) -> TracedLoss:
    data = named_states(states) | {param_key(name): value[:, None] for name, value in params.items()}
    # Text cannot be traced. It is left out, and stops only a loss that reads it.
    slots = [Slot(key, leaf.shape[2:], leaf.dtype == bool) for key, leaf in data.items() if leaf.dtype.kind in "biuf"]

    def call(function: Function, inputs: dict[str, Any]) -> Any:
        if isinstance(states, dict):
            state = {name: inputs.get(state_key(name), _Text()) for name in states}
        else:
            state = inputs[STATE]
        result = function(inputs[ACTION], state, **{name: inputs[param_key(name)] for name in params})
        if (found := getattr(result, "shape", ())) and result.size != 1:
            raise not_a_number(tuple(found), shape, map_states(lambda leaf: leaf.shape[2:], states))
        return result.reshape(()) if found else result

    graph, constants = trace(function, call, [Slot(ACTION, shape), *slots])
    if graph.steps[graph.outputs[0]].shape:
        raise Untraceable("it returns a list")
    return TracedLoss(graph, constants, shape)


class _Text:
    """Stands for a state that is not a number, and ends the trace if it is used."""

    def _refuse(self, *_: Any) -> Any:
        raise Untraceable("it reads a state that is not a number")

    __eq__ = __ne__ = __bool__ = __hash__ = __str__ = _refuse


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


def _reproduces(box: BlackBox, found: Array, actions: Array, states: States, params: Params) -> bool:
    """Whether the function gives `found`, wherever both have a value."""
    if _close(found, box.values(actions, states, params)):
        return True
    # `~(a < x)` is logic on NumPy's numbers, as its author meant, but not on Python's.
    function = box.function
    as_numpy = lambda value: np.float64(value) if type(value) in (int, float) else value
    on_numpy = lambda action, state, **keywords: function(as_numpy(action), map_states(as_numpy, state), **keywords)
    try:
        return _close(found, replace(box, function=on_numpy).values(actions, states, params))
    except Exception:
        return False


def _close(found: Array, expected: Array) -> bool:
    pairs = [pair for pair in zip(found.ravel().tolist(), expected.ravel().tolist()) if pair[0] != pair[1]]
    largest = max((abs(value) for value in expected.ravel().tolist() if abs(value) < np.inf), default=0.0)
    # The second term allows for a loss that is small because its terms cancel.
    allowed = lambda value: 1e-9 * abs(value) + min(1e-12 * largest, 1e-3 * abs(value)) + 1e-14 * min(largest, 1.0)
    return not any(abs(p - q) > allowed(min(p, q, key=abs)) for p, q in pairs)


def _surface_errors(box: BlackBox, actions: Array, states: States, params: Params) -> None:
    """Let the function's own error through, unless it is only about these probes or about the shape of the draws."""
    try:
        if not np.isnan(box.values(actions, states, params)).all():
            return
    except (TypeError, ValueError) as error:
        entries = map_states(lambda leaf: leaf.reshape(1, PROBES, -1)[..., 0], states)
        has_vectors = any(leaf.ndim > 2 for leaf in leaves(states)) and actions.ndim == 2
        if has_vectors and not isinstance(error, DecisionError) and _succeeds(box.values, actions, entries, params):
            raise not_a_number(None, (), map_states(lambda leaf: leaf.shape[2:], states)) from error
        raise
    # NaN may only mean that the probes missed the domain; but a function that fails wherever it is called is broken.
    elsewhere = [np.full((1, 1, *actions.shape[2:]), sign * 10.0**power) for sign in (1, -1) for power in range(-6, 13)]
    if all(np.isnan(box.values(action, states, params)).all() for action in elsewhere):
        action, state = box.arguments(actions[0], map_states(lambda leaf: leaf[0], states))[0]
        with np.errstate(all="ignore"):
            box.call(action, state, {name: value.item() for name, value in params.items()})


def _succeeds(function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except Exception:
        return False
    return True


def _refuse_randomness(box: BlackBox, actions: Array, states: States, params: Params, repeats: int) -> None:
    runs = [box.values(actions, states, params) for _ in range(repeats)]
    if any(not np.array_equal(run, runs[0], equal_nan=True) for run in runs[1:]):
        raise DecisionError(
            "The loss gave different values for the same action and state, so it seems to draw its own random "
            "numbers. Draw them once and pass them with the posterior, as in {'theta': theta, 'noise': noise}."
        )


def _with_fastest_call(box: BlackBox, actions: Array, states: States, params: Params) -> BlackBox:
    """Call the function once for all draws, if that gives what one call for each does."""
    tried = [actions[:, i : i + 1] for i in range(0, actions.shape[1], 2)]
    expected = np.concatenate([box.values(action, states, params) for action in tried])
    if not np.isfinite(expected).any():
        return box
    for spread in (partial(_on_arrays, box.function), partial(_mapped, box.function)):
        faster = replace(box, over_draws=spread)
        try:
            found = np.concatenate([faster.values(action, states, params) for action in tried])
        except Exception:
            continue
        if _close(found, expected) and (np.isnan(found) == np.isnan(expected)).all():
            return faster
    return box


def _on_arrays(function: Function, action: Any, draws: States, /, **params: Any) -> Any:
    found = function(action, draws, **params)
    if np.shape(found) != leaves(draws)[0].shape[-1:]:
        # The function pooled the draws, or has a branch that ignores them.
        single = BlackBox(lambda _, state: function(action, state, **params), False)
        return single.values(np.zeros((1, 1)), map_states(lambda leaf: np.moveaxis(leaf, -1, 0)[None], draws), {})[0]
    return found


def _mapped(function: Function, action: Any, draws: States, /, **params: Any) -> Any:
    return jax.vmap(lambda state: function(action, state, **params), in_axes=-1)(draws)


def _check_signature(function: Any, params: Params) -> None:
    if not callable(function):
        raise DecisionError(
            f"The loss must be a function loss(action, state), but got a {type(function).__name__}. "
            "The loss comes first, then the posterior."
        )
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    try:
        signature.bind(None, None, **params)
    except TypeError as error:
        keywords = "".join(f", {name}=..." for name in params)
        raise DecisionError(
            f"The loss is called as loss(action, state{keywords}), but it takes {signature}: {error}. Give further "
            "arguments through params=, and call a catalogue factory first, as in ds.losses.pinball(0.9)."
        ) from None
    first, second, *_ = (*(name.lower() for name in signature.parameters), "", "")
    marks_estimate = second.startswith(first) and re.fullmatch(r"_?(hat|est\w*|pred\w*)", second[len(first) :])
    named_action = _ACTION_NAMES.fullmatch(second) or (first == "theta" and second in ("d", "delta"))
    if marks_estimate or second == "action" or (_STATE_NAMES.fullmatch(first) and named_action):
        raise DecisionError(
            f"The loss takes ({first}, {second}), which puts the state first, but it is called as loss(action, state). "
            f"Swap the arguments to ({second}, {first}), or rename them if {first} really is the action."
        )
