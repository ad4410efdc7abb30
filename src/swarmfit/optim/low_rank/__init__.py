"""`rule="low_rank"`: a swarm of rank-1 offsets around one shared network."""
