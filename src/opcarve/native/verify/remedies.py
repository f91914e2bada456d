"""Says what to do about a failed verification. A looser tolerance is only ever the remedy for rounding."""

from opcarve.common.records.build import Cause, Verification
from opcarve.errors import VerificationError
from opcarve.reference.sizes import Lengths

_REMEDIES: dict[Cause, str] = {
    "failure": "If the message names no mistake of the model's, this is a fault of opcarve's; please report it",
    "shape": "A build keeps the ranks and shapes that export traced; make them follow from the inputs' sizes alone",
    "export": (
        "The model depends on something that torch.export froze, such as a Python value that changes between calls "
        "or a branch on a size; keep it in a buffer or an input, or branch with torch.cond"
    ),
    "tie": (
        "Both answers are valid, so the build cannot be verified on these inputs; give inputs without the tie, or "
        "settle the order in the model, with sort(stable=True) for equal values and sorted=True in topk"
    ),
    "rounding": "This is rounding; if that much is acceptable, allow it with --rtol or --atol",
    "unstable": (
        "The model magnifies rounding until it decides this output, so no answer can be verified; compute that part "
        "in float64 or in a stabler form, or give inputs on which it is stable"
    ),
    "quantisation": "If that much is acceptable, raise --error-bound; otherwise build with a wider --precision",
    "divergence": (
        "This looks like a fault of opcarve's; please report it, and meanwhile write that part of the model with "
        "other operators"
    ),
}


def remedy_for(cause: Cause, lengths: Lengths, *, is_quantised: bool = False) -> str:
    """Return the remedy for a cause. `lengths` are those of the dynamic axes in the sample that failed."""
    unit_axes = [axis for axis, length in lengths.items() if length == 1]
    if unit_axes and cause in ("shape", "export"):
        return (
            f"Export traced the model for sizes above 1, and at {unit_axes[0]}=1 it does something else, as squeeze() "
            f"or a branch on the size would; start the range of {unit_axes[0]} at 2, or change that line"
        )
    if is_quantised and cause == "rounding":
        return "This is rounding, which quantisation would only add to; build in float32, where it can be allowed"
    return _REMEDIES[cause]


def refusal(verification: Verification) -> VerificationError:
    """Return the error that reports a failed verification."""
    subject = "the exported program" if verification.cause == "export" else "the build"
    findings = "; ".join(str(part) for part in (verification.problem, verification.divergence) if part)
    message = f"{subject} differs from eager PyTorch: {findings}; nothing was installed. {verification.remedy}"
    return VerificationError(message, verification)
