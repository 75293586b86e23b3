#!/usr/bin/env bash
# Everything that needs a GPU. Name the stages to run, or none for all of them. The runs resume.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
one_run=(-m haltwise study paper-mano --out runs/paper-mano --set seed=0 --set objective.prior=0.3)

for stage in ${@:-tests fixed benchmarks gate}; do
  case $stage in
    tests) "$python" -m pytest -q -m gpu ;;
    fixed) "$python" "${one_run[@]}" --set objective.kind=fixed ;;
    benchmarks)
      "$python" benchmarks/training.py paper --repeats 7 --profile
      "$python" benchmarks/exit.py --rows 50000 --batch-sizes 1 256 4096 0 --repeats 3 --never margin hidden_cosine
      "$python" benchmarks/generation.py ouro-shaped --width 2048 --layers 24 --vocabulary 49152 --queue 2
      ;;
    gate) "$python" "${one_run[@]}" --set 'grid.objective.kind=[fixed,gate]' --set objective.gate=linear --set objective.beta=0.1 ;;
    *) echo "unknown stage $stage; choose from tests, fixed, benchmarks, gate" >&2; exit 2 ;;
  esac
done
