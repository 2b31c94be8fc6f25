"""Estimates the multiply-adds a cycle of the inner loops in aarch64 object files, with llvm-mca.

It models a core's pipes, with all data in the first-level cache. It is no measurement.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

# Of one instruction on whole vectors, by the kind of product.
BYTES = {"sdot": 16, "smmla": 32, "smlal": 8, "smlal2": 8, "smull": 8, "smull2": 8}
FLOATS = {"fmla": 4}
LEAST_PRODUCTS = 8


def loops_in(objects: Path, llvm: str) -> Iterator[tuple[str, list[str]]]:
    """Each one's function, and its instructions. A loop inside it counts as running once."""
    dump = [f"llvm-objdump{llvm}", "-dC", "--no-show-raw-insn", "--mattr=+all", str(objects)]
    function = ""
    straight: dict[int, str] = {}  # By address, since the last branch forwards.
    for line in subprocess.check_output(dump, text=True).splitlines():
        if heading := re.fullmatch(r"\w+ <(.*)>:", line):
            function = re.sub(r"abyssal::\w+::|\(anonymous namespace\)::", "", heading[1])
        elif line.startswith("Disassembly of section"):
            straight = {}
        elif branch := re.match(r"\s*\w+:\s+(?:b|b\.\w+|[ct]bn?z)\s.*?0x(\w+) <", line):
            if (target := int(branch[1], 16)) in straight:
                yield function, [text for address, text in straight.items() if address >= target]
            else:
                straight = {}
        elif instruction := re.match(r"\s*(\w+):\s+([^/<]*)", line):
            straight[int(instruction[1], 16)] = instruction[2]


def cycles_of(loop: list[str], core: str, llvm: str) -> float:
    command = [f"llvm-mca{llvm}", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("core", help="such as neoverse-n1 or neoverse-v2")
    parser.add_argument("objects", type=Path, nargs="+")
    parser.add_argument("--only", default="", help="a pattern for the functions' names")
    parser.add_argument("--llvm", default="-19", help="the suffix of LLVM's programs")
    arguments = parser.parse_args()
    print(f"{'a cycle':>7} {'mul-adds':>8} {'length':>6}  function")
    for objects in arguments.objects:
        for function, loop in loops_in(objects, arguments.llvm):
            names = [text.split()[0] for text in loop]
            kinds = BYTES if BYTES.keys() & names else FLOATS
            products = [kinds[name] for name in names if name in kinds]
            if len(products) >= LEAST_PRODUCTS and re.search(arguments.only, function):
                rate = sum(products) / cycles_of(loop, arguments.core, arguments.llvm)
                print(f"{rate:7.1f} {sum(products):8} {len(loop):6}  {function[:130]}")


if __name__ == "__main__":
    main()
