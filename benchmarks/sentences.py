"""Print the sentences of WikiText files, one on each line: python benchmarks/sentences.py wiki.valid.raw"""

import re
import sys
from pathlib import Path

for file in sys.argv[1:]:
    text = re.sub(
        r" @(.)@ ", r"\1", Path(file).read_text(encoding="utf-8")
    )  # WikiText writes 1,000 as 1 @,@ 000
    for sentence in re.split(r"(?<= [.?!]) |\n", text):
        if 5 <= len(sentence.split()) <= 40 and not sentence.strip().startswith("="):
            print(sentence.strip())
