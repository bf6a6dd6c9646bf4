"""Finding the best configs: the search, the processes that compile and measure, and the sweep that drives them."""
