"""Multi-head latent attention, whose V is the first columns of its K: the cache is read once for both."""
