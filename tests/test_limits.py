"""Past a size limit the refusal comes before any memory is taken."""

import subprocess
import sys

import pytest

TOO_LARGE = [
    "ds.Reals(10**10)",
    "ds.bayes_action(squared, [1, 2], range(10**12))",
    "ds.bayes_action(lambda a, x, p, q: p * a - q, [1, 2], params={'p': np.ones((10**6, 1)), 'q': np.ones(10**6)})",
    "ds.bayes_action(squared, np.broadcast_to(1.0, 10**11))",
    "ds.credible_interval(np.broadcast_to(1.0, 10**11))",
    "ds.bayes_action(squared, ds.Draws(np.broadcast_to(1.0, (10**11, 5)), batch=0))",
    "ds.bayes_action(squared, ds.Draws(np.broadcast_to(1.0, (10**6, 5)), batch=0), range(10**5))",
    "ds.Problem(squared, lambda p: scipy.stats.binom(10**6, p)).minimax(np.linspace(0, 1, 10**5))",
]

SCRIPT = """
import resource, sys
import numpy as np, scipy.stats, decisolve as ds
squared = ds.losses.squared
ds.bayes_action(squared, [1, 2])
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30, held + 2**30))
for call in sys.argv[1:]:
    try:
        print("accepted", eval(call))
    except ds.DecisionError as error:
        print("refused", error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory through /proc")
def test_refusals_fit_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", SCRIPT, *TOO_LARGE], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["refused"] * len(TOO_LARGE)
    assert done.stdout.count("the limit is") >= len(TOO_LARGE) - 1
