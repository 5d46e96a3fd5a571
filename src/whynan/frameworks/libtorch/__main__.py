"""Started by the recorder at a program's first trip. It answers each step on stdin with a verdict."""

import signal
import sys
from pathlib import Path

from whynan.frameworks.libtorch.analyst import serve

signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is for the program, and needs no traceback from here
serve(Path(sys.argv[1]) if sys.argv[1:] else None)
