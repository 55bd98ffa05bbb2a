"""Results print briefly, show in notebooks, become tables and travel between processes."""

import math
import multiprocessing
import operator
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import decisolve as ds
from decisolve.decisions import bayes_action

DRAWS = np.random.default_rng(0).gamma(3, size=(2, 30, 200))
LABELLED = xr.DataArray(
    DRAWS,
    dims=("shop", "product", "draw"),
    coords={"shop": ["north", "south"], "product": [f"p{i}" for i in range(30)], "shelf": ("product", np.arange(30))},
)
BATCH = ds.Draws(LABELLED, batch=("shop", "product"))
THETAS = np.linspace(0, 1, 21)
COIN = ds.Problem(lambda a, p: (a - p) ** 2, lambda p: stats.binom(4, p))
GUESS = ds.Problem(lambda a, p: abs(a - p), lambda p: stats.binom(2, p), [0, 1])


def launch(option, x):
    return 3 - x if option == "go" else 0.0


MAKERS = {
    "number": lambda: ds.bayes_action(ds.losses.squared, DRAWS[0, 0]),
    "long vector": lambda: ds.bayes_action(ds.losses.squared, DRAWS[0], ds.Reals(200)),
    "many options": lambda: ds.bayes_action(lambda a, x: abs(a[0] - x), [1, 2], [(i, "x" * 500) for i in range(50)]),
    "large batch": lambda: ds.bayes_action(ds.losses.squared, ds.Draws(DRAWS.reshape(-1, 4), batch=0)),
    "labelled options": lambda: ds.bayes_action(launch, BATCH, ["go", "wait"]),
    "interval": lambda: ds.credible_interval(BATCH),
    "set": lambda: ds.credible_set(np.arange(0, 4000, 2)),
    "labelled sets": lambda: ds.credible_set(BATCH),
    "sets": lambda: ds.credible_set(stats.beta([0.5, 2], 0.5), 0.8),
    "rule": lambda: COIN.bayes_rule(stats.beta(2, 2)),
    "randomized rule": lambda: GUESS.minimax(THETAS).rule,
    "worst case": lambda: COIN.worst_case(lambda y: y / 4, THETAS),
    "minimax": lambda: COIN.minimax(THETAS),
    "inadmissible": lambda: COIN.admissibility(lambda y: y / 4 + 0.3, THETAS),
    "admissible": lambda: COIN.admissibility(lambda y: 0.5, THETAS),
    "minimax action": lambda: ds.minimax_action(ds.losses.absolute, [1, 2, 7], [1, 4]),
}


@pytest.fixture(scope="module")
def results():
    return {name: make() for name, make in MAKERS.items()}


def text_of(result):
    return "".join(ElementTree.fromstring(result._repr_html_()).itertext())


@pytest.mark.parametrize("name", MAKERS)
def test_every_result_prints_briefly_converts_and_pickles(results, name):
    result = results[name]
    lines = repr(result).splitlines()
    assert len(lines) <= 16 and max(map(len, lines)) <= 100
    assert lines[0].startswith(type(result).__name__) and text_of(result).startswith(lines[0])
    copy = pickle.loads(pickle.dumps(result))
    assert repr(copy) == repr(result)
    pd.testing.assert_frame_equal(copy.to_pandas(), result.to_pandas())
    xr.testing.assert_identical(copy.to_xarray(), result.to_xarray())


def test_results_work_in_another_process(results):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(repr, results.values())) == list(map(repr, results.values()))
        assert pool.submit(operator.attrgetter("mcse"), results["number"]).result() == results["number"].mcse
        assert pool.submit(results["rule"], 3).result() == pytest.approx((3 + 2) / (4 + 4))
        solved_there = pool.submit(ds.bayes_action, ds.losses.squared, DRAWS[0, 0]).result()
    assert solved_there.mcse == pytest.approx(DRAWS[0, 0].std() / 200**0.5, rel=0.3)


def test_errors_are_computed_only_on_request(monkeypatch):
    asked = []
    monkeypatch.setattr(bayes_action, "_monte_carlo_error", lambda *args: asked.append(args[-1]) or np.ones(1))
    decision = ds.bayes_action(ds.losses.squared, DRAWS[0, 0])
    repr(decision), decision._repr_html_(), decision.to_pandas(), decision.to_xarray(), pickle.dumps(decision)
    assert not asked
    assert decision.to_pandas(errors=True)[["mcse", "risk_mcse"]].to_numpy().tolist() == [[1, 1]]


def test_many_draws_stay_behind():
    draws = np.random.default_rng(0).normal(size=400_000)
    pickled = pickle.dumps(ds.bayes_action(ds.losses.squared, draws))
    assert len(pickled) < 5000 and pickle.loads(pickled).mcse == pytest.approx(400_000**-0.5, rel=0.1)


def test_a_decision_whose_loss_has_changed_still_pickles():
    shift = [0.0]
    decision = ds.bayes_action(lambda a, x: math.fabs(a - x) + shift[0], [1.0, 2.0, 4.0])
    shift[0] = 1.0
    copy = pickle.loads(pickle.dumps(decision))
    assert copy.action == decision.action
    with pytest.raises(ds.DecisionError, match="changed"):
        _ = copy.mcse


def test_what_is_not_proven_is_said(results):
    black_box = lambda a, x: math.fabs(a - x)
    assert "certified  NO" in repr(ds.bayes_action(black_box, [1.0, 2.0, 4.0]))
    assert "NO for 2 problems" in repr(ds.bayes_action(black_box, ds.Draws(DRAWS[0, :2, :5], batch=0)))
    assert "NO" not in repr(results["number"]) + repr(results["large batch"])
    for name in ("worst case", "minimax", "admissible", "inadmissible", "minimax action"):
        assert "claimed between them" in repr(results[name]) and "claimed between them" in text_of(results[name])


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.text("<>&\"'$/ab", min_size=1, max_size=20))
def test_the_users_text_stays_text(text):
    batch = ds.Draws(xr.DataArray(np.eye(2), dims=(text, "draw"), coords={text: [text, "c"]}), batch=text)
    for posterior in ([0.0, 1.0], batch):
        decision = ds.bayes_action(lambda a, x: x, posterior, [text, "c"])
        tags = {element.tag for element in ElementTree.fromstring(decision._repr_html_()).iter()}
        assert text in text_of(decision) and tags <= {"div", "strong", "table", "tr", "th", "td", "span"}


def test_tables_keep_the_batchs_labels(results):
    decision, means = results["labelled options"], LABELLED.mean("draw")
    frame, dataset = decision.to_pandas(), decision.to_xarray()
    assert frame.index.names == ["shop", "product"] and frame.loc[("south", "p7"), "shelf"] == 7
    np.testing.assert_allclose(frame["risks[go]"], 3 - means.to_series(), atol=1e-12)
    assert (frame["action"] == np.where(means.to_series() > 3, "go", "wait")).all()
    xr.testing.assert_allclose(dataset["risks"].sel(option="go", drop=True), 3 - means)
    xr.testing.assert_equal(results["interval"].to_xarray()["upper"], results["interval"].upper)


def test_a_series_of_params_labels_the_table():
    index = pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["kind", "size"])
    shift = pd.Series([1.0, 2.0, 3.0], index)
    decision = ds.bayes_action(lambda a, x, shift: (a - x - shift) ** 2, [-1.0, 1.0], params={"shift": shift})
    pd.testing.assert_series_equal(decision.to_pandas()["action"], shift, check_names=False)
    assert decision.to_pandas().index.names == ["kind", "size"]
    assert decision.to_xarray()["action"].sel(kind="b", size=1) == pytest.approx(3)


def test_a_dim_may_share_its_name_with_a_field():
    draws = xr.DataArray([[1.0, 3.0], [5.0, 7.0]], dims=("risk", "draw"), coords={"risk": ["low", "high"]})
    dataset = ds.bayes_action(ds.losses.squared, ds.Draws(draws, batch="risk")).to_xarray()
    assert dataset["action"].sel(risk="high") == pytest.approx(6) and dataset["risk_"].values == pytest.approx(1)


def test_intervals_and_sets_have_named_ends(results):
    frame = ds.bayes_action(ds.losses.interval(0.01), [1.0, 2.0, 4.0], ds.Intervals()).to_pandas()
    assert frame[["action[lower]", "action[upper]"]].to_numpy().tolist() == [[1, 4]]
    pieces = results["sets"].to_pandas()
    assert pieces.index.tolist() == [(0, 0), (0, 1), (1, 0)]
    assert pieces.loc[(1, 0), "lower"] == pytest.approx(stats.beta(2, 0.5).ppf(0.2))


def test_tables_of_rules(results):
    rule = results["rule"].to_pandas()
    assert rule["y"].tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(rule["action"], (rule["y"] + 2) / 8)
    assert results["randomized rule"].to_xarray([1])["probability"].values == pytest.approx(0.5, abs=1e-6)
    minimax = results["minimax"].to_pandas()
    assert minimax["theta"].tolist() == THETAS.tolist()
    assert minimax["prior"] @ minimax["risk"] == pytest.approx(1 / 36)
    assert results["admissible"].to_pandas().set_index("theta").loc[0.5, "prior"] == pytest.approx(1)


def test_a_missing_package_is_named(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match="pip install xarray"):
        results["number"].to_xarray()
