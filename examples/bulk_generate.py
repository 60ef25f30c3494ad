"""`hf-cb generate`, on Dolly unless `--data` names other rows. Run it again to resume."""

from __future__ import annotations

import sys

from hf_cb.__main__ import main

if __name__ == "__main__":
    status = main(["generate", "--data", "databricks/databricks-dolly-15k", *sys.argv[1:]])
    sys.exit(status.replace("hf-cb generate:", "error:", 1) if isinstance(status, str) else status)
