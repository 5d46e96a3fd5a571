"""Run every benchmark, each in a process of its own. Name some, such as `torch jax`, to run only those."""

import os
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).parent
    scripts = [folder / f"bench_{name}.py" for name in sys.argv[1:]] or sorted(folder.glob("bench_*.py"))
    failures = 0
    for script in scripts:
        print(f"\n## {script.stem.removeprefix('bench_')}\n", flush=True)
        failures += subprocess.run([sys.executable, script], env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode != 0
    sys.exit(bool(failures))
