"""The GPU path, where the cost is kernel launches and host syncs. Opt-in, since it has not been run on a GPU yet."""
