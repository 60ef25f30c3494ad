"""OpenAI's batch files: a request on each line in, a response on each line out."""
