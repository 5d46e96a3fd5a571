"""Python runs this at start-up, because `whynan run` put its folder on PYTHONPATH.

The script is thus run by a plain `python`, and its Python children are watched too. Any interpreter that the
command starts may land here, including old ones and ones that do not have whynan installed.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_watching() -> None:
    import importlib.util

    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("whynan", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["whynan"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["whynan"])
    importlib.import_module("whynan.launch.child").start()


def _run_the_shadowed_sitecustomize() -> None:
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    _run_the_shadowed_sitecustomize()
finally:
    if "WHYNAN_SPOOL" in os.environ and sys.hexversion >= 0x030A0000:
        _start_watching()
