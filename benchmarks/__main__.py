"""Run every benchmark, or those named: `python -m benchmarks [topic ...]`."""

import importlib
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
    for name in sys.argv[1:] or names:
        module = importlib.import_module(f"benchmarks.{name}")
        if hasattr(module, "main"):
            print(f"\n## {name}")
            module.main()
