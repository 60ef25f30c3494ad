"""The engine, which runs jobs to their end. Start at `loop.py`.

- `tracker.py` holds the jobs, which are the only truth.
- `workspace.py` holds all that can be rebuilt from them: the runner, the schedule and the cache.
- `recovery.py` does that after a fault, and `changes.py` follows a model that changes.
"""

from .loop import Engine
from .workspace import Limits, Pace, Status

__all__ = ["Engine", "Limits", "Pace", "Status"]
