"""An evaluation's finding: one plain sentence, made from its numbers."""

from haltwise.utils.storage import Json


def finding(run: Json) -> str:
    loops, policy = run["loops"], run["policy"]["test"]
    if run["labelled"]:
        opening = f"On {run['task']}, {run['model']['name']} scores {run['accuracy']:.1%} ({run['metric']})"
        opening += f" with all {loops} loops"
    else:
        opening = f"{run['task']} has no answers, so early exits are compared with "
        opening += f"what {run['model']['name']} answers after all {loops} loops"

    def reaches(point: Json) -> str:
        share = f"{point['accuracy']:.1%}" + " agreement" * (not run["labelled"])
        return f"{share} in {point['depth']:.2f} loops"

    gate, best = run["table"]["gate"], run["table"]["best"]
    points = [f"its gate reaches {reaches(gate)}"] if gate else []
    points.append(f"the best readout, {best['readout']}, reaches {reaches(best)}")
    certified = (
        f"the certified policy reaches {reaches(policy)}"
        if policy["depth"] < loops
        else "no early exit is certified"
    )
    return f"{opening}. Uncertified, {' and '.join(points)}; {certified}."
