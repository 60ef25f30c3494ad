"""OpenAI's format: bodies in, responses out. It knows neither files nor weights, only a `Frontend`.

`bodies.py` declares the fields and `messages.py` checks the chats. `exchange.py` turns one body into
requests. `responses.py` and `choices.py` write their answers, whole or in chunks.
"""
