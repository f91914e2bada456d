"""Hold `check` against the recorded verdicts of the one-operator cases: make truth [ARGS="CASE..."]."""

import json
import sys
from importlib import import_module
from pathlib import Path

import opcarve
from cases import target_cases


def main(names: list[str]) -> int:
    for vendor in ("onnxscript", "onnxruntime", "executorch.exir"):
        import_module(vendor)  # Once here, so that each case's worker has them already.
    truth = json.loads(Path(target_cases.__file__).with_name("target_truth.json").read_text())["cases"]
    verdicts = disagreements = 0
    for name in names or truth:
        result = opcarve.check(*target_cases.CASES[name](), targets=truth[name], cache=False)
        print(name, flush=True)
        for target, expected in truth[name].items():
            found = result.targets[target]
            stages = {"ok"} if found.ok else {gap.stage if found.ok is False else "unknown" for gap in found.gaps}
            agrees = stages == {expected} or (expected == "doubtful" and stages in ({"ok"}, {"convert"}))
            verdicts, disagreements = verdicts + 1, disagreements + (not agrees)
            if not agrees:
                print(f"  DISAGREES on {target}: recorded {expected}, found {', '.join(sorted(stages))}")
            for gap in found.gaps:
                print(f"  {target}  {gap.op}  {gap.stage}: {gap.reason}" + (f"  [{gap.fix}]" if gap.fix else ""))
    print(f"{verdicts - disagreements} of {verdicts} verdicts agree")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
