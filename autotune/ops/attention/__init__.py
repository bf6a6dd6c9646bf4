"""What the front end needs of attention: its flags and workloads, its charts, and the peers that `bench` times."""
