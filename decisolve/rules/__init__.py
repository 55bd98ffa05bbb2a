"""Decision rules, judged before the data are seen."""
