"""How often each kind of certificate breaks its budget, and how much it saves, where the true risk is known.

    python benchmarks/certificate.py

The simulated populations are those of the tests.
"""

import runpy
from pathlib import Path
from typing import Any

import numpy as np

simulation = runpy.run_path(str(Path(__file__).parents[1] / "tests/helpers/populations.py"))
MAX_DROP, CONFIDENCE, SETS = (simulation[name] for name in ("MAX_DROP", "CONFIDENCE", "SETS"))


def main() -> None:
    def row(name: str, population: Any, **options: Any) -> None:
        found = [np.array(list(population.outcomes(units, **options))) for units in (500, 2000, 10_000)]
        broken = " / ".join(f"{each[:, 0].sum():.0f}" for each in found)
        depths = " / ".join(f"{each[:, 1].mean():.2f}" for each in found)
        print(f"| {name} | {broken} | {depths} | {population.possible():.2f} |", flush=True)

    print(f"max_drop {MAX_DROP}, confidence {CONFIDENCE}; sets of 500 / 2,000 / 10,000 rows or groups\n")
    print(f"| Population or option | Broken, of {SETS} | Mean depth, of 6 | Possible |\n|---|---|---|---|")
    tables = simulation["populations"]()
    for name, population in tables.items():
        row(name, population)
    row("Uncertified, where answers settle", tables["Answers settle"], certify=False)


if __name__ == "__main__":
    main()
