"""Usage: yaml_to_json.py FILE. Prints its documents as one JSON list."""

import json
import sys
from pathlib import Path

import yaml

print(json.dumps([it for it in yaml.safe_load_all(Path(sys.argv[1]).read_text()) if it]))
