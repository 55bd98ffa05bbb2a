"""Next week's stock for 2,000 products, each with its own price and cost, from a NumPyro fit.

The sales and prices are simulated. Needs numpyro, pandas and xarray.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import xarray as xr
from numpyro.infer import MCMC, NUTS

import decisolve as ds

PRODUCTS, WEEKS = 2000, 8

rng = np.random.default_rng(0)
catalogue = pd.DataFrame(index=pd.Index([f"sku-{i:04}" for i in range(PRODUCTS)], name="product"))
catalogue["cost"] = rng.uniform(1, 10, PRODUCTS).round(2)
catalogue["price"] = (catalogue["cost"] * rng.uniform(1.1, 4, PRODUCTS)).round(2)
catalogue["shelf"] = rng.choice([24, 48, 96], PRODUCTS)
sold = rng.poisson(WEEKS * rng.gamma(2, 8, PRODUCTS))


def model(sold):
    """Weekly rates are Gamma(shape, rate) across products. They are integrated out here, and drawn below."""
    shape = numpyro.sample("shape", dist.LogNormal(0, 2))
    rate = numpyro.sample("rate", dist.LogNormal(0, 2))
    numpyro.sample("sold", dist.GammaPoisson(shape, rate / WEEKS), obs=sold)


mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=300, num_samples=1000, progress_bar=False)
mcmc.run(jax.random.key(0), sold)
shape, rate = (np.asarray(mcmc.get_samples()[name])[:, None] for name in ("shape", "rate"))
# The loss depends on next week's demand, so that is the state: draws from the posterior predictive.
demand = rng.poisson(rng.gamma(shape + sold, 1 / (rate + WEEKS)))
demand = ds.Draws(xr.DataArray(demand, dims=("draw", "product"), coords={"product": catalogue.index}), batch="product")


def loss(stock, demand, cost, price):
    return cost * stock - price * min(stock, demand)


prices = catalogue[["cost", "price"]]
decision = ds.bayes_action(loss, demand, ds.Integers(lower=0, upper=catalogue["shelf"]), params=prices)
print(decision)

average = np.minimum(np.round(sold / WEEKS), catalogue["shelf"])
catalogue["stock"] = decision.to_pandas()["action"]
print(f"\n{catalogue.head()}\n")
print(f"Expected profit:             {-decision.risk.sum():,.0f}")
print(f"Stocking the average sales:  {-ds.posterior_risk(loss, demand, average, params=prices).sum():,.0f}")
