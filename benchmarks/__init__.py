"""Run each as `python -m benchmarks.NAME`, on an idle machine. Unless told otherwise, a process gets one thread."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
