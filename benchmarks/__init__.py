import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtime reports each session to its maker
