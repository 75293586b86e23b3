#!/usr/bin/env bash
# Everything that needs a GPU, the most valuable first. It needs no network, and stops within ten minutes.
# Run it again until it exits with 0, or with 1 if a step failed. With 75, there is more to do.
# Each step's output is in runs/gpu/STEP.log. Delete STEP.done or STEP.failed there to repeat that step.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
folder=${FOLDER:-runs/gpu}
limit=${LIMIT:-540}  # seconds, after which a training has 40 more to save its state
export HF_HUB_OFFLINE=1
mkdir -p "$folder"

# step NAME resumes|restarts ARGUMENTS...
step() {
  local name=$1 kind=$2 left=$((limit - SECONDS)) had_all_the_time=$((SECONDS < 5))
  shift 2
  [[ -e $folder/$name.done || -e $folder/$name.failed ]] && return
  ((left > 0)) || exit 75
  echo "$name" >&2
  timeout --kill-after=40 "$left" "$python" "$@" 2>&1 | tee -a "$folder/$name.log"
  case ${PIPESTATUS[0]} in
    0) touch "$folder/$name.done" ;;
    124 | 137)
      [[ $kind == restarts && $had_all_the_time == 1 ]] && touch "$folder/$name.failed"
      exit 75
      ;;
    *) touch "$folder/$name.failed" ;;
  esac
}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no GPU")' || exit 2
SECONDS=0
paper=(-m haltwise study paper-mano --out "$folder/paper-mano" --set seed=0 --set objective.prior=0.3)

step kernel-tests restarts -m pytest -q -m "gpu and not slow"
step command-tests restarts -m pytest -q -m "gpu and slow"
step fixed-prior resumes "${paper[@]}" --set objective.kind=fixed
step exit-speed restarts benchmarks/exit.py --rows 50000 --batch-sizes 1 256 4096 0 --repeats 3 --never margin
step training-speed restarts benchmarks/training.py paper --repeats 7 --profile
step generation-speed restarts benchmarks/generation.py ouro-shaped --width 2048 --layers 24 --vocabulary 49152 --queue 2
step linear-gate resumes "${paper[@]}" --set 'grid.objective.kind=[fixed,gate]' --set objective.gate=linear --set objective.beta=0.1

! compgen -G "$folder/*.failed"
