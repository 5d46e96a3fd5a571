"""Started by the recorder at a program's first trip. It answers each step on stdin with a verdict."""

import sys
from pathlib import Path

from whynan.frameworks.libtorch.analyst import serve

serve(Path(sys.argv[1]) if sys.argv[1:] else None)
