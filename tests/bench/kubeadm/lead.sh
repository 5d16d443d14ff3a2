#!/bin/bash
# Runs under `kimg run`, with every node off. It prints a line before and after each timed part.
set -euo pipefail
script=$(dirname "$0")/node.sh

await() {
  local deadline=$((SECONDS + 300))
  until "$@" 2>/dev/null; do
    ((SECONDS < deadline)) || { tail "$KIMG_NODES"/*/state/var/log/kimg-scripts.log >&2 && exit 1; }
    sleep 0.05
  done
}
is_ready() { grep -q "^$1 *Ready" "$KIMG_NODES/cp1/state/var/tmp/nodes"; }
start() { for node; do touch "$KIMG_NODES/$node/seed/go"; done; }

for node in cp1 cp2 cp3 w1 w2 w3; do
  cp "$script" "$KIMG_NODES/$node/seed/user-data"
  rm "$KIMG_NODES/$node/off"
done
for node in cp1 cp2 cp3 w1 w2 w3; do await test -e "$KIMG_NODES/$node/state/var/tmp/prepared"; done
sync

echo starting
start cp1
await test -e "$KIMG_NODES/cp1/state/var/tmp/nodes"
start cp2 cp3 w1 w2
for node in cp1 cp2 cp3 w1 w2; do await is_ready $node; done
echo five

sleep 8
echo starting
start w3
await is_ready w3
echo later
