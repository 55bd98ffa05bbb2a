"""The catalogue of common losses. The modules beside it read any loss: its graph, slopes, convexity and ranges."""

from decisolve.losses.catalogue import absolute, huber, interval, interval_score, linex, pinball, squared, zero_one

__all__ = ["absolute", "huber", "interval", "interval_score", "linex", "pinball", "squared", "zero_one"]
