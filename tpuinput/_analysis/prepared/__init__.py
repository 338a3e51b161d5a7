"""`prepare`: the shards, stores of events, config and limits of a prepared folder."""
