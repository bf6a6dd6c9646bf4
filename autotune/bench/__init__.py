"""`autotune bench`: the public functions, our default config and the peers, timed in one run by one method."""
