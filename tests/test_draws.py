"""Every container of draws reaches the same canonical layout, or a clear error."""

import math
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import decisolve as ds
from decisolve import DecisionError, Draws
from decisolve.posteriors.batch import Batch, align
from decisolve.posteriors.draws import read_draws

CUBE = np.random.default_rng(0).normal(size=(2, 5, 3))
SHOPS = xr.DataArray(CUBE, dims=("chain", "draw", "shop"), coords={"shop": list("abc"), "city": ("shop", list("XXY"))})


def everything(draws):
    return read_draws(draws).block(slice(None))


@pytest.mark.parametrize(
    "hold",
    [
        list,
        tuple,
        jnp.asarray,
        pd.Series,
        np.ma.masked_invalid,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: jnp.asarray(x, dtype=jnp.bfloat16),
        lambda x: pd.Series(x, dtype="Float64"),
        lambda x: xr.DataArray(x, dims="anything"),
        lambda x: np.repeat(x, 2)[::2],
    ],
)
def test_one_variable_in_any_container(hold):
    states, weights = everything(hold(np.array([0.5, 1.5, -2.0])))
    assert states.tolist() == [[0.5, 1.5, -2.0]]
    assert states.dtype == np.float64
    assert weights is None


@pytest.mark.parametrize(
    ("values", "kind"),
    [(np.uint8([1, 2]), "i"), ([True, False], "b"), (["a", "b"], "U"), (pd.Series(["a", "b"], dtype="category"), "U")],
)
def test_discrete_draws_keep_their_kind(values, kind):
    states, _ = everything(values)
    assert (states.dtype.kind, states[0].tolist()) == (kind, list(values))


@pytest.mark.parametrize(
    "hold",
    [
        dict,
        pd.DataFrame,
        lambda d: pd.DataFrame(d).to_records(index=False),
        lambda d: xr.Dataset({name: ("sample", values) for name, values in d.items()}),
        lambda d: {"u": pd.Series(d["u"]), "v": pd.Series(d["v"])[::-1]},
    ],
)
def test_joint_draws(hold):
    states, _ = everything(hold({"u": [1.0, 2.0], "v": [3, 4]}))
    assert {name: values.tolist() for name, values in states.items()} == {"u": [[1.0, 2.0]], "v": [[3, 4]]}


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.permutations(range(5)), st.sampled_from("CF"), st.lists(st.integers(0, 5), min_size=1, max_size=7))
def test_axes_may_lie_in_any_order(order, memory, rows):
    canonical = np.arange(2 * 3 * 4 * 5 * 6.0).reshape(2, 3, 4, 5, 6)
    weights = canonical[..., 0] + 1
    at = order.index
    draws = Draws(
        np.array(canonical.transpose(order), order=memory),
        weights=weights.transpose([axis for axis in order if axis != 4]),
        batch=(at(0), at(1)),
        axis=(at(2), at(3)),
    )
    sample = read_draws(draws)
    states, normalised = sample.block(np.array(rows))
    expected = weights.reshape(6, 20)[rows]
    assert (sample.batch.shape, sample.count, sample.chains) == ((2, 3), 20, 4)
    assert (states == canonical.reshape(6, 20, 6)[rows]).all()
    assert np.allclose(normalised, expected / expected.sum(axis=1, keepdims=True), rtol=1e-14, atol=0)


def test_xarray_pools_chains_wherever_they_lie():
    for values in (SHOPS, SHOPS.transpose("shop", "draw", "chain"), SHOPS.stack(sample=("chain", "draw"))):
        assert read_draws(values).chains == 2
        np.testing.assert_array_equal(everything(values)[0][0], CUBE.reshape(10, 3))


def test_variables_without_a_batch_dim_are_shared():
    data = xr.Dataset({"sales": SHOPS, "trend": SHOPS.mean("shop"), "size": ("shop", [7, 8, 9])})
    states, _ = everything(Draws(data, batch="shop"))
    assert [values.shape for values in states.values()] == [(3, 10), (1, 10), (3, 10)]
    assert states["size"][:, 4].tolist() == [7, 8, 9]


def test_a_wide_table_is_a_labelled_batch():
    sample = read_draws(Draws(pd.DataFrame(CUBE[0], columns=list("abc")), batch="columns"))
    means = sample.batch.wrap(sample.block(slice(None))[0].mean(axis=1))
    assert means.sel(columns="b") == pytest.approx(CUBE[0, :, 1].mean())


@pytest.mark.parametrize(
    "given",
    [
        {"weights": [1, 0, 3]},
        {"weights": [0.5e308, 0, 1.5e308]},
        {"weights": [1e-310, 0, 3e-310]},
        {"log_weights": [-9000, -np.inf, np.log(3) - 9000]},
        {"log_weights": [9000, 0, np.log(3) + 9000]},
        {"weights": pd.Series({"z": 3, "x": 1, "y": 0})},
    ],
)
def test_weights_are_normalised(given):
    draws = Draws(pd.Series({"x": 1.0, "y": 2.0, "z": 3.0}), **given)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(draws)).weights, [0.25, 0, 0.75], rtol=1e-11)


def test_labelled_weights_align_by_dim_and_label():
    weights = np.exp(SHOPS)
    shuffled = weights.sel(shop=list("cab")).transpose("shop", "draw", "chain")
    expected = (weights / weights.sum(("chain", "draw"))).values.reshape(10, 3).T
    np.testing.assert_allclose(Draws(SHOPS, weights=shuffled, batch="shop").weights, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [1.0, np.nan], "NaN, first at draw 1"),
        (lambda: {"u": [1.0, np.inf]}, "'u' hold an infinite"),
        (lambda: Draws(SHOPS.where(SHOPS.shop != "b"), batch="shop"), "shop=b"),
        (lambda: [1.0, None], "missing"),
        (lambda: ["a", np.nan], "missing"),
        (lambda: pd.Series([1, pd.NA], dtype="Int64"), "NaN|missing"),
        (lambda: np.ma.masked_less([1.0, 2.0], 2), "masked"),
        (lambda: [], "empty"),
        (lambda: {}, "empty"),
        (lambda: np.empty((0, 3)), "empty"),
        (lambda: 3.0, "single value"),
        (lambda: [[1, 2], [3]], "ragged"),
        (lambda: {"u": [1, 2], "v": [3]}, "ragged"),
        (lambda: [1j, 2], "real numbers"),
        (lambda: iter([1, 2]), "Pass an array"),
        (lambda: Draws([1, 2], weights=[1, -1]), "negative"),
        (lambda: Draws([1, 2], weights=[0, 0]), "zero weight"),
        (lambda: Draws([1, 2], weights=[1, np.nan]), "NaN"),
        (lambda: Draws([1, 2], weights=[1]), "one weight for each draw"),
        (lambda: Draws([1, 2], log_weights=[0, np.inf]), "infinite"),
        (lambda: Draws([1, 2], weights=[1, 1], log_weights=[0, 0]), "Both"),
        (lambda: Draws(np.eye(2), weights=[[1, 1], [0, 0]], batch=0), "zero weight"),
        (lambda: Draws(pd.Series([1, 2]), weights=pd.Series([1, 1], index=[5, 6])), "labels"),
        (lambda: Draws([1, 2], batch=0), "no axis"),
        (lambda: Draws(np.eye(2), batch=0, axis=0), "twice"),
        (lambda: Draws(np.eye(2), axis=2), "not an axis"),
        (lambda: Draws(SHOPS, batch="store"), "not an axis"),
    ],
)
def test_bad_draws_are_refused(make, message):
    with pytest.raises(DecisionError, match=message):
        everything(make())


def test_a_tracer_is_refused():
    with pytest.raises(DecisionError, match="outside jit"):
        jax.jit(everything)(jnp.arange(3.0))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_block_costs_only_its_own_memory(order):
    values = np.ones((40, 50, 1000), dtype=np.float32, order=order)
    tracemalloc.start()
    states, _ = read_draws(Draws(values, batch=(0, 1))).block(np.arange(45, 55))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert states.shape == (10, 1000)
    assert peak < values.nbytes / 10


def test_clean_draws_are_neither_copied_nor_exposed_to_writes():
    values = np.ones((5, 7))
    states, _ = read_draws(Draws(values, batch=0)).block(np.arange(1, 4))
    assert np.shares_memory(states, values)
    assert values.flags.writeable and not states.flags.writeable


SHOP_BATCH = read_draws(Draws(SHOPS, batch="shop")).batch


@pytest.mark.parametrize(
    "cost",
    [[1, 2, 3], pd.Series({"c": 3, "a": 1, "b": 2}), xr.DataArray([3, 2, 1], coords={"shop": list("cba")})],
)
def test_params_align_by_label(cost):
    batch, rows, params = align(SHOP_BATCH, {"cost": cost})
    result = batch.wrap(params["cost"])
    assert rows.tolist() == [0, 1, 2]
    assert result.to_series().to_dict() == {"a": 1, "b": 2, "c": 3}
    assert result.city.values.tolist() == list("XXY")


def test_a_new_dim_sweeps_every_problem():
    price = xr.DataArray([10, 20], coords={"price": [10, 20]})
    batch, rows, params = align(SHOP_BATCH, {"price": price, "cost": pd.Series({"c": 3, "a": 1, "b": 2}), "tax": 0.5})
    assert (batch.dims, rows.tolist()) == (("shop", "price"), [0, 0, 1, 1, 2, 2])
    assert batch.wrap(params["price"] - params["cost"] - params["tax"]).sel(shop="b", price=20) == 17.5


def test_labelled_params_label_the_results_of_one_posterior():
    batch, rows, params = align(Batch(), {"u": pd.Series({"p": 1, "q": 2}), "v": pd.Series({"q": 20, "p": 10})})
    assert rows.tolist() == [0, 0]
    assert batch.wrap(params["u"] + params["v"]).to_series().to_dict() == {"p": 11, "q": 22}


def test_plain_params_broadcast_as_in_numpy():
    batch, rows, params = align(Batch((3,)), {"cost": [[1], [2]]})
    assert (batch.shape, rows.tolist(), params["cost"].tolist()) == ((2, 3), [0, 1, 2] * 2, [1, 1, 1, 2, 2, 2])


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (pd.Series({"a": 1, "b": 2, "z": 3}), r"\['c'\] missing and \['z'\] not expected"),
        (pd.Series([1, 2, 3]), "labels"),
        (pd.Series([1, 2, 3], index=list("aab")), "missing"),
        (xr.DataArray([1, 2], dims="shop"), "2 entries"),
        (xr.DataArray(np.ones(5), dims="draw"), "does not index separate problems"),
        ([1, 2], "does not broadcast"),
        ([1, np.nan, 3], "NaN"),
        ("cheap", "numbers"),
    ],
)
def test_params_that_do_not_fit_are_refused(cost, message):
    with pytest.raises(DecisionError, match=message):
        align(SHOP_BATCH, {"cost": cost})


def test_columns_that_are_not_numbers_matter_only_once_they_are_read():
    frame = pd.DataFrame({"when": pd.date_range("2020", periods=4), "note": ["a", None] * 2, "x": [1.0, 2, 3, 6]})
    assert ds.bayes_action(lambda a, x: (a - x["x"]) ** 2, frame).action == pytest.approx(3)
    assert ds.bayes_action(lambda a, x: math.pow(a - x["x"], 2), frame).action == pytest.approx(3)
    with pytest.raises(ds.DecisionError, match="missing values"):
        ds.bayes_action(lambda a, x: (a - (x["note"] == "a")) ** 2, frame)


@pytest.mark.parametrize("loss", [lambda a, x: a != x, lambda a, x: x != a, ds.losses.squared])
def test_labels_are_not_compared_with_numbers(loss):
    with pytest.raises(ds.DecisionError, match="list them as the actions"):
        ds.bayes_action(loss, ["wet", "dry", "wet"])
