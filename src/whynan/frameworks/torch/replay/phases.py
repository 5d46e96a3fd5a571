"""Sort the ops that run outside the model into input, forward and update, by what flows through them."""

from __future__ import annotations

from whynan.frameworks.torch.replay.program import Instruction, Program


def assign_phases(program: Program, outside_model: set[Instruction], step: int) -> None:
    ops = [instruction for instruction in program.instructions if instruction.op is not None]
    weights = {slot for slot, given in program.inputs.items() if given.source.role == "weight"}
    outputs = {slot for slot, given in program.inputs.items() if given.source.role == "output"}
    from_weights = _follow_results(ops, outside_model, weights, weights | outputs, step)
    _follow_uses(ops, outside_model, weights, from_weights)


def _follow_results(
    ops: list[Instruction], outside_model: set[Instruction], weights: set[int], from_weights: set[int], step: int
) -> set[int]:
    """Go by what each op reads. Returns `from_weights`, with the slots added that the weights have a part in."""
    from_gradients: set[int] = set()
    model_has_run = any_backward = False
    for instruction in ops:
        reads, made = _read_slots(instruction), _made_slots(instruction)
        if instruction.phase == "backward":
            model_has_run, any_backward = False, True
        elif "optimizer" in instruction.attrs:
            instruction.phase = "update"
        elif instruction not in outside_model:
            model_has_run = True
        elif reads & from_gradients or weights & {ref.slot for ref in instruction.writes}:
            instruction.phase = "update"
            if not any_backward and step:  # a constraint applied right after the optimizer's step
                instruction.step = step - 1
        elif reads & from_weights:  # a model need not be a module
            model_has_run = True
        elif not model_has_run:
            instruction.phase = "input"
        if instruction.phase in ("backward", "update"):
            from_gradients |= made - weights
        if reads & from_weights:
            from_weights |= made
    return from_weights


def _follow_uses(
    ops: list[Instruction], outside_model: set[Instruction], weights: set[int], from_weights: set[int]
) -> None:
    """Go by where each op's result is used: an op that only feeds the model or the update belongs with that."""
    feeds_update: dict[int, Instruction] = {}
    feeds_model: set[int] = set()
    for instruction in reversed(ops):
        reads, made = _read_slots(instruction), _made_slots(instruction)
        prepares_data = instruction in outside_model and made & feeds_model and not made & from_weights
        if prepares_data and instruction.phase == "forward":
            instruction.phase = "input"
        if prepares_data or (reads & weights and instruction.phase == "forward"):
            feeds_model |= reads
        update = next((feeds_update[slot] for slot in made if slot in feeds_update), None)
        if update and instruction in outside_model and instruction.phase != "update":
            instruction.phase, instruction.step = "update", update.step
        if instruction.phase == "update":
            feeds_update.update(dict.fromkeys(reads - weights, instruction))


def _read_slots(instruction: Instruction) -> set[int]:
    return {ref.slot for ref in instruction.reads}


def _made_slots(instruction: Instruction) -> set[int]:
    return {ref.slot for ref in (*instruction.writes, *instruction.results) if ref}
