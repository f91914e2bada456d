"""Hold `check` against the recorded verdicts of the one-operator cases: make truth [ARGS="CASE..."]."""

import json
import sys
from importlib import import_module
from pathlib import Path

import opcarve
from cases import target_cases


def failing_stages(target_result) -> set[str]:
    """Return the stages at which the target fails, or else "ok" or "unknown"."""
    if target_result.ok is None:
        return {"unknown"}
    return {"ok"} if target_result.ok else {gap.stage for gap in target_result.gaps}


def main(names: list[str]) -> int:
    for vendor in ("onnxscript", "onnxruntime", "executorch.exir"):
        import_module(vendor)  # Each case's worker then has them already.
    truth = json.loads(Path(target_cases.__file__).with_name("target_truth.json").read_text())["cases"]
    verdicts = disagreements = 0
    for name in names or truth:
        result = opcarve.check(*target_cases.CASES[name](), targets=truth[name], cache=False)
        print(name, flush=True)
        for target, expected in truth[name].items():
            stages = failing_stages(result.targets[target])
            agrees = stages == {expected} or (expected == "doubtful" and stages in ({"ok"}, {"convert"}))
            verdicts += 1
            if not agrees:
                disagreements += 1
                print(f"  DISAGREES on {target}: recorded {expected}, found {', '.join(sorted(stages))}")
            for gap in result.targets[target].gaps:
                print(f"  {target}  {gap.op}  {gap.stage}: {gap.reason}" + (f"  [{gap.fix}]" if gap.fix else ""))
    print(f"{verdicts - disagreements} of {verdicts} verdicts agree")
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
