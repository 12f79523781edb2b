"""Writes data/tokens.bin from a text file, with its paragraphs shuffled: prepare.py TEXT [SEED]"""

import random
import sys
from pathlib import Path

documents = Path(sys.argv[1]).read_bytes().split(b"\n\n")
random.Random(int(sys.argv[2]) if sys.argv[2:] else 0).shuffle(documents)
target = Path(__file__).parent / "data" / "tokens.bin"
target.parent.mkdir(exist_ok=True)
target.write_bytes(b"\0".join(documents))
