"""Prints why tests were skipped, and fails if the list of allowed skips lacks any of them."""

import re
import sys
from collections import Counter
from pathlib import Path


def main(allowed_file: str, log_file: str) -> int:
    lines = Path(allowed_file).read_text().splitlines()
    allowed = [re.compile(line) for line in lines if line and not line.startswith("#")]
    reasons: Counter[str] = Counter()
    unlisted = set()
    for line in Path(log_file).read_text().splitlines():
        test, _, reason = line.partition("\t")
        reasons[reason] += 1
        if not any(pattern.fullmatch(f"{test}: {reason}") for pattern in allowed):
            unlisted.add(f"{test}: {reason}")
    for reason, count in reasons.most_common():
        print(f"{count:6} times: {reason}")
    for skip in sorted(unlisted):
        print(f"Not in {allowed_file}: {skip}")
    return 1 if unlisted else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
