"""Events, and the statistics, log, warnings and explanations made from them."""
