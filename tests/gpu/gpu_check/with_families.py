"""Writes the small checkpoint of each family and format, and prints what transformers gave for each.

It runs as a program, because it needs numpy and safetensors. Usage: with_families.py FOLDER
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from reference import families

if __name__ == "__main__":
    records = {}
    for name in [*families.FAMILIES, *families.FORMATS]:
        if name != "qwen2-head-20":  # GPUs have no kernel for it.
            folder = Path(sys.argv[1]) / name
            folder.mkdir()
            flags = families.FAMILIES[name].flags if name in families.FAMILIES else ()
            records[name] = {"folder": str(families.write(name, folder)), "flags": flags, **families.recorded(name)}
    print(json.dumps(records))
