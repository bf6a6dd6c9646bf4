"""`autotune bench`: what the dispatcher serves, the default config and the peers, timed in one run by one method."""
