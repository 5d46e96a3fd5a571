import json
import sys
from pathlib import Path

import pytest

from support.programs import execute


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space through /proc and glibc")
def test_a_diagnosis_that_runs_out_of_memory_is_coarser_but_never_wrong(tmp_path):
    program = Path(__file__).parent / "programs/short_of_memory.py"
    outcome = execute([sys.executable, str(program)], tmp_path, {"MALLOC_MMAP_THRESHOLD_": "65536", "WHYNAN_DEBUG": ""})
    assert outcome.status == 0, outcome.stderr
    assert "whynan failed" not in outcome.stderr
    results = json.loads(outcome.stdout)
    assert [result["cause"] for result in results[:2]] == ["log-of-zero", "unknown"]
    for result in results:
        assert result["intact"]
        assert result["cause"] == "log-of-zero" or "not enough memory" in result["notes"][0]
