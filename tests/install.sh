#!/usr/bin/env bash
# Installs abyssal in each way that users can, and runs it away from the checkout.
# Any arguments go to CMake, for the C++ library.
set -euo pipefail

repository=$(git rev-parse --show-toplevel)
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
cd "$elsewhere"

echo "== A wheel of the last commit, built from its git URL"
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels -C build-dir=build/wheel "git+file://$repository"
venv/bin/pip install --quiet wheels/abyssal-*.whl
ls venv/lib/python3*/site-packages/abyssal/{py.typed,_core.pyi}
HF_HUB_OFFLINE=1 venv/bin/abyssal generate -p "What is 418 + 267?" | grep "The sum is 685"
PYTHONPATH=$repository/tests/python venv/bin/python -c \
  'import pathlib, texts; texts.write_model(pathlib.Path("model"))'
venv/bin/abyssal generate model -p hello --weights q4 --max-tokens 8 --ignore-eos --json |
  grep '"finish_reason": "length"'
(
  exec 3< <(HF_HUB_OFFLINE=1 exec venv/bin/abyssal serve --port 0)
  server=$!
  trap 'kill "$server"' EXIT
  read -r -t 120 _ _ url <&3 # "Serving at URL", on loopback.
  get() {
    no_proxy='*' venv/bin/python -c 'import httpx, sys
with httpx.Client() as http:
    for url in sys.argv[1:]: print(http.get(url).raise_for_status().text)' "${@/#/$url/}"
  }
  get health | grep '"status":"ok"'
  get "" | grep '<title>abyssal</title>'
  mapfile -t files < <(git -C "$repository/python/abyssal/_server" ls-tree --name-only HEAD static/)
  get "${files[@]/static\/index.html/}" | grep 'export function drawMarkdown'
)

echo "== The C++ library, and a program that finds it"
library=$repository/build/install
rm -rf "$library"
cmake -S "$repository" -B "$library" "$@"
cmake --build "$library"
cmake --install "$library" --prefix "$elsewhere/prefix"
rm -r "$library"
cp -r "$repository/examples/cpp" example
cmake -S example -B example/build -DCMAKE_PREFIX_PATH="$elsewhere/prefix"
cmake --build example/build
example/build/generate model 5 6 7
