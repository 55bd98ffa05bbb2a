"""The README, the manual, the docstrings and the examples run, and say what is so."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import decisolve as ds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
# A block of code, and what it prints if the page shows that right after it.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)

matplotlib.use("Agg")


def read(path):
    return path.read_text(encoding="utf-8")


def without_method(printed):
    """The words and numbers of a printed result, less those that depend on rounding or on the route taken."""
    return re.sub(r"\(gap .*\)|method .*", "", printed).split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_prints_what_is_shown(page, capsys):
    text, scope = read(page), {"__name__": page.stem}
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback point to the right line of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), scope)
        plt.close("all")
        printed = capsys.readouterr().out
        assert block[2] is None or without_method(printed) == without_method(block[2])


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([\w./]+\.\w+|LICENSE)", read(page))]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_nothing_is_left_out_of_the_lists():
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in read(PAGES[0])]
    assert not [path.name for path in EXAMPLES if path.name not in read(ROOT / "docs/examples.md")]
    assert set(re.findall(r"::: decisolve\.(\w+)", read(ROOT / "docs/reference.md"))) == set(ds.__all__)


def test_docstring_examples():
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(ds.__path__, "decisolve.")]
    results = [doctest.testmod(module, verbose=False) for module in modules]
    assert sum(result.attempted for result in results) > 0 and not any(result.failed for result in results)


def check_eight_schools(effects, decision, **_):
    promises = np.append(effects[effects[:, 0] >= 0, 0], 0)[:, None]
    short = promises - effects[:, 0]
    risks = (-20 * promises + (short > 0) * (50 + 40 * short)).mean(axis=1)
    assert decision.certified.all() and decision.risk[0] == pytest.approx(risks.min())


def check_stock(demand, catalogue, decision, **_):
    met = (demand.values.to_numpy() <= catalogue["stock"].to_numpy()).mean(axis=0)
    enough = met >= 1 - catalogue["cost"] / catalogue["price"] - 1e-9
    assert decision.certified.all() and (enough | (catalogue["stock"] == catalogue["shelf"])).all()


def check_ab_rollout(decision, **_):
    assert decision.action == "free shipping"
    assert decision.risk == pytest.approx(10_000 - 1e6 * (26.5 * 513 - 30 * 413) / 10_002, abs=3000)


def check_bid(draws, decision, local, **_):
    order = np.argsort(-draws["rival"])
    profits = np.arange(1, 4001) * draws["rival"][order] - np.cumsum(draws["cost"][order])
    assert decision.certified and -decision.risk == pytest.approx(profits.max() / 4000) and local.fun > decision.risk


def check_media_budget(decision, **_):
    assert decision.certified.all() and decision.action.sum(axis=1) == pytest.approx(500)
    assert (np.diff(decision.action[:, 2]) < 0).all(), "caution moves money from the least certain channel"


def check_trial_size(n, best, **_):
    # For large n the worst regret tends to that of a normal mean.
    assert n == 40 and best.risk == pytest.approx(0.16997121 / np.sqrt(2 * n), rel=0.01)


def check_bottling(rules, **_):
    assert rules["Bayes rule"].bayes_risk == pytest.approx(0.005)


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_an_example_runs_and_is_right(script, capsys):
    scope = runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
    globals()[f"check_{script.stem}"](**scope)
