"""An OpenAI endpoint on a model that the caller holds.

A request passes the checks of `listener.py` and `limits.py` in `app.py`. `routes.py` reads it, and
`jobs.py` follows it through the batch. `running.py` owns the threads.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from .listener import Listener

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    from .running import Server


def serve(
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | Literal[False] | None = None,
    name: str | None = None,
    **default_options: Any,
) -> Server:
    """Serve a model from threads of this process, and return once it listens. Use the result in `with`.

    Args:
        tokenizer: Or a processor. The server works on a copy.
        port: With 0, the system picks a free one.
        api_key: By default `HF_CB_API_KEY`, or else a random one. False asks for none, on loopback only.
        name: What requests call the model. By default, its `name_or_path`.
        default_options: As for `ContinuousBatchGenerator`. `keep_cache` is on.
    """
    with Listener(host, port, api_key) as listener:
        from .running import Server

        return Server(listener, model, tokenizer, name, **default_options)
