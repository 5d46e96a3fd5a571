"""Run every benchmark, each in a process of its own. Name some, such as `torch jax`, to run only those."""

import compileall
import os
import subprocess
import sys
from pathlib import Path

# Whether glibc hands a step's memory back to the system is an accident of layout, and can cost a tenth of the step.
STEADY = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}

if __name__ == "__main__":
    folder = Path(__file__).parent
    compileall.compile_dir(folder.parent / "src", quiet=1)  # as pip does when it installs
    scripts = [folder / f"bench_{name}.py" for name in sys.argv[1:]] or sorted(folder.glob("bench_*.py"))
    failures = 0
    for script in scripts:
        print(f"\n## {script.stem.removeprefix('bench_')}\n", flush=True)
        failures += subprocess.run([sys.executable, script], env=os.environ | STEADY).returncode != 0
    sys.exit(bool(failures))
