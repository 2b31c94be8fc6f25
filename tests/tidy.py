"""Runs clang-tidy on C++ sources, each with the flags of the first build tree that compiles it.

Sources that the build merges are checked merged, which parses their headers only once.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# These checks ignore included files, so a merged source that may concern them is also run alone.
MAIN_FILE_CHECKS = "--checks=-*,misc-unused-alias-decls,misc-unused-using-decls"
USING_OR_ALIAS = re.compile(r"^\s*(using\s+(?!enum|namespace)[^=;]+;|namespace\s+\w+\s*=)", re.M)


def sources_in(unit):
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'#include "(.+)"', unit.read_text())]


def plan(trees, sources):
    """A compilation database, and the arguments of each run."""
    left = {source.resolve() for source in sources}
    database, runs = [], []
    for tree in trees:
        for entry in json.loads((tree / "compile_commands.json").read_text()):
            unit = Path(entry["file"])
            new = sorted(left.intersection(source.resolve() for source in sources_in(unit)))
            if not new:
                continue
            left.difference_update(new)
            database.append(entry)
            rules = new[0].parent / ".clang-tidy"  # A merged unit lies outside its sources' folder.
            runs.append([f"--config-file={rules}", unit] if rules.exists() else [unit])
            for source in set(new) - {unit.resolve()}:
                command = entry["command"].replace(str(unit), str(source))
                database.append(entry | {"file": str(source), "command": command})
                if USING_OR_ALIAS.search(source.read_text()):
                    runs.append([MAIN_FILE_CHECKS, source])
    # For a source that no tree compiles, clang-tidy borrows the flags of a neighbour.
    return database, runs + [[source] for source in sorted(left)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="clang-tidy")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--database", type=Path, required=True, help="a folder to write it to")
    parser.add_argument("--trees", type=Path, nargs="+", required=True)
    parser.add_argument("--sources", type=Path, nargs="+", required=True)
    options = parser.parse_args()

    database, runs = plan(options.trees, options.sources)
    (options.database / "compile_commands.json").write_text(json.dumps(database, indent=1))
    line = [options.program, "--quiet", "-p", options.database]
    line.append("--extra-arg=-Wno-ignored-optimization-argument")  # GCC's, for Arm.

    def passes(arguments):
        result = subprocess.run([*line, *arguments], capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout + result.stderr, end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(options.jobs) as pool:
        failed = list(pool.map(passes, runs)).count(False)
    print(f"clang-tidy: {len(options.sources)} sources in {len(runs)} runs, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
