"""The functions of a model that we take over, such as attention and linear products."""
