"""`GradScaler.step` found no gradient on any of the optimizer's parameters.

PyTorch reports it as "No inf checks were recorded for this optimizer", but nothing was infinite. The
optimizer holds other parameters than the model that ran, or they are frozen, or `backward()` was not called,
or `zero_grad()` came between it and the step.

## Example

```python
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model = torch.nn.Linear(2, 1)  # replaced after the optimizer was made
model(torch.ones(2)).sum().backward()
print(optimizer.param_groups[0]["params"][0].grad)  # None
```

## What to do

- Build the optimizer last, after copying, wrapping or replacing any part of the model.
- Keep the order: `zero_grad`, forward, `scaler.scale(loss).backward()`, `scaler.step`, `scaler.update`.

```python
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
print(optimizer.param_groups[0]["params"][0].grad)  # 1, 1
```

## What does not work

- Turning off mixed precision: the error goes, and the optimizer silently updates nothing.
- Setting `requires_grad` on the loss: the gradient still reaches no parameter.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass

from whynan.analysis.numbers import show
from whynan.causes import Cause
from whynan.fixes.failing import FailingStep, PatchSite
from whynan.fixes.judging import as_fix, describe
from whynan.fixes.script import Edit
from whynan.fixes.writing import replacement
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Finding, Fix, Location, Related
from whynan.model.trial import Changes, Formula, Trial, TrialError

_NO_NAN = 'nothing here is NaN. "No inf checks were recorded" only means that the optimizer had no gradients.'


@dataclass
class ScalerFacts:
    """What was seen between the last update and the scaler's step."""

    step: int
    framework: str
    optimizer: str
    parameters: int
    trainable: int  # of the optimizer's parameters
    in_graph: int  # of those, how many the forward pass used while it recorded gradients
    others_with_gradients: int  # parameters that have a gradient, and are not the optimizer's
    backward_ran: bool
    stepped_before: bool  # this optimizer has had gradients in an earlier step
    stepped_at: Location | None
    created_at: Location | None
    scaled_at: Location | None
    backward_at: Location | None
    cleared_at: Location | None  # where the gradients were cleared after the backward pass
    detached_at: Location | None


def no_gradients(facts: ScalerFacts) -> Finding:
    """The finding for a scaler that found no gradients. The earliest thing that went wrong gets the blame."""
    holds = f"{facts.optimizer}'s {facts.parameters} parameters"

    def blame(op: str, line: Location | None, title: str, *, why: str, advice: str) -> Finding:
        finding = _finding(facts, f"{title}, so the scaler found no gradients", line, op, why, advice)
        finding.notes.append(_NO_NAN)
        others = {"the scaler fails": facts.stepped_at}
        if op == "step":
            others = {"the optimizer is made": facts.created_at, "the graph may be cut": facts.detached_at}
        finding.related = [Related(label, at) for label, at in others.items() if at and at != finding.location]
        return finding

    if not facts.backward_ran:
        return blame(
            "scale",
            facts.scaled_at,
            "backward never ran",
            why="there was no backward pass since the last update. Scaling the loss only multiplies it.",
            advice="Call backward on the scaled loss",
        )
    if facts.cleared_at:
        return blame(
            "zero_grad",
            facts.cleared_at,
            "the gradients were cleared before the step",
            why="the backward pass made gradients, and they were cleared before the scaler could read them.",
            advice="Clear the gradients after the step, or before the backward pass",
        )
    if not facts.trainable:
        return blame(
            "step",
            facts.stepped_at,
            "the optimizer's parameters are frozen",
            why=f"none of {holds} requires a gradient.",
            advice="Unfreeze the parameters that should learn, or give the optimizer those that are not frozen",
        )
    if facts.in_graph or not facts.others_with_gradients:
        return blame(
            "step",
            facts.stepped_at,
            "the graph was detached from the parameters",
            why=f"the backward pass ran, and reached none of {holds}.",
            advice="Keep the loss in the graph: do not detach it, rebuild it from numbers or compute it without "
            "gradients",
        )
    if facts.stepped_before:
        return blame(
            "step",
            facts.stepped_at,
            "this step's loss leaves the optimizer's parameters out",
            why=f"none of {holds} has a part in this loss, though they had gradients in an earlier step.",
            advice="Call `scaler.step` on this optimizer only in the steps that use its parameters. If the model has "
            "been replaced since, make the optimizer again",
        )
    return blame(
        "optimizer",
        facts.created_at,
        "the optimizer holds another model's parameters",
        why=f"none of {holds} has a part in the loss, while {facts.others_with_gradients} others got gradients.",
        advice="Make the optimizer from the model that is trained, after any copying or replacing of it",
    )


def unscaled_backward(facts: ScalerFacts, scale: float) -> Finding:
    why = (
        f"the scaler divides the gradients by its scale, {show(scale)}, but they were never multiplied by it. "
        "The updates would be that much too small."
    )
    title = "backward ran on the unscaled loss, so there are no scaled gradients"
    return _finding(facts, title, facts.backward_at, "backward", why, "Call backward on the scaled loss")


def _finding(facts: ScalerFacts, title: str, line: Location | None, op: str, why: str, advice: str) -> Finding:
    return Finding(
        "no-gradients",
        title,
        phase="update",
        step=facts.step,
        op=op,
        location=line or facts.stepped_at,
        framework=facts.framework,
        why=why,
        state="no update was made; the weights are intact",
        fixes=[Fix(advice)],
    )


_Patch = tuple[str, list[Edit], Changes]


def propose(finding: Finding, trial: Trial, stepped_at: Location | None, scale: float) -> list[Fix]:
    """A patch that gives the optimizer finite gradients takes the place of the finding's advice."""
    failing = FailingStep(Diagnosis(finding), trial)
    site, step, rule = failing.site(finding.location), failing.site(stepped_at), _RULES.get(finding.op or "")
    if not (site and step and rule and site.runs and site.script is step.script):
        return finding.fixes
    try:
        title, edits, changes = rule(site, step, scale)
        fix, _ = as_fix(title, site.script, edits)
        outcome = trial.run(changes)
    except TrialError:
        return finding.fixes
    if not outcome.gradients:
        return finding.fixes
    fix.verified, fix.evidence = outcome.finite, describe(outcome)
    return [fix]


def _owner(site: PatchSite) -> ast.expr:
    if not (isinstance(site.node, ast.Call) and isinstance(site.node.func, ast.Attribute)):
        raise TrialError("it is not a method call")
    return site.node.func.value


def _call_backward(site: PatchSite, step: PatchSite, scale: float) -> _Patch:
    script, statement = site.script, site.script.parent(site.node)
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        edit = script.line_after(statement, f"{statement.targets[0].id}.backward()")
    elif isinstance(statement, ast.Expr) or (isinstance(statement, ast.Attribute) and statement.attr == "backward"):
        # The scaled loss is dropped, or its `backward` is named and never called.
        edit = Edit(*script.span(statement), f"{script.text_of(site.node)}.backward()")
    else:
        raise TrialError("the scaled loss is used in another way")
    scaled = [op.outputs[0] for run in site.runs for op in run.ops if op.name == "mul"]
    results = {value: Formula(lambda loss: loss.backward(), [value]) for value in scaled}
    return "Call backward on the scaled loss", [edit], Changes(results=results)


def _scale_first(site: PatchSite, step: PatchSite, scale: float) -> _Patch:
    loss, scaler = _owner(site), _owner(step)
    if site.name != "backward" or site.library or site.script.scope(loss) is not site.script.scope(scaler):
        raise TrialError("the scaler may have no name where backward is called")
    edit = replacement(site.script, loss, "_1.scale(_0)", [loss, scaler])
    calls = [op for run in site.runs for op in run.ops]
    arguments = {op: {op.operands[0]: Formula(lambda root: root * scale, op.operands[:1])} for op in calls}
    return "Call backward on the scaled loss", [edit], Changes(arguments=arguments)


def _clear_later(site: PatchSite, step: PatchSite, scale: float) -> _Patch:
    script = site.script
    clearing, stepping = script.statement(site.node), script.statement(step.node)
    block = script.block(stepping)
    if script.scope(clearing) is not script.scope(stepping) or len(script.block(clearing)) < 2:
        raise TrialError("the statement cannot be moved")
    following = block[block.index(stepping) + 1 :][:1]
    last = next((s for s in following if ast.unparse(s) == f"{ast.unparse(_owner(step))}.update()"), stepping)
    edits = script.moving(clearing, after=last)
    return "Clear the gradients after the step", edits, Changes(skipped={op for run in site.runs for op in run.ops})


_RULES: dict[str, Callable[[PatchSite, PatchSite, float], _Patch]] = {
    "scale": _call_backward,
    "backward": _scale_first,
    "zero_grad": _clear_later,
}


CAUSE = Cause(may_be_in_samples=False)
