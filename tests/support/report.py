"""Reads back the data in a report."""

import base64
import gzip
import json
import re
from pathlib import Path


def runs_in(file):
    packed = re.search(r'type="application/gzip">(.*?)</script>', Path(file).read_text(encoding="utf-8"))[1]
    runs = json.loads(gzip.decompress(base64.b64decode(packed)))
    return [run | {"metrics": {name: json.loads(text) for name, text in run["metrics"].items()}} for run in runs]
