"""Run jobs on Ray: reader actors build shards, encoder actors score them, and the dispatcher connects the two."""
