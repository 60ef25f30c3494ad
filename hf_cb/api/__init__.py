"""`generate`'s arguments or a `Request` to a job; a finished job to stock's output or a `Completion`."""
