"""Tell the forward pass, the backward pass and the update apart, and find the losses and gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import cast

from whynan.analysis.graph_trace import reachable
from whynan.frameworks.jax.dataflow.graph import Node, Outline
from whynan.model.trace import Value

PASSIVE = frozenset({"move", "cast"})
LAYERS = frozenset({"matmul", "conv"})
_SUMS = PASSIVE | {"add", "sub"}  # their derivatives leave no equation behind
_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})
_CANDIDATES = 512


class Passes:
    """The passes of a flattened step. `results` are the values that the program got back."""

    def __init__(self, graph: Outline, results: Iterable[Value | None]) -> None:
        self.graph = graph
        self.results = set(results)
        self._backward = [
            value for node in graph.nodes if node.place.outer_pass == "transpose" for value in node.outputs
        ]
        self.derived = set(graph.downstream(self._backward))  # computed from a gradient
        self._following = self._find_following()
        self.losses = self._find_losses(self._find_factors(set()))
        self.factors = self._find_factors(set(self.losses))
        differentiated = (value for node in graph.nodes if node.place.outer_pass == "jvp" for value in node.operands)
        self.feeding = set(upstream(differentiated))  # read by the differentiated function

    @property
    def gradients(self) -> list[Value]:
        """What the backward pass hands on: to the program, or to an op outside any derivative."""
        return [
            value
            for value in filter(is_float, self._backward)
            if value in self.results or any(map(is_outside_derivatives, self.graph.readers[value]))
        ]

    def _find_following(self) -> set[Node]:
        """The forward ops that may be factors: they follow another op of their site, or only a checkpoint runs them."""
        following, forward, previous = set(), set(), None
        for node in self.graph.nodes:
            place = node.place
            if place.transposed or not place.derivatives:
                continue
            if place.recomputed:
                if (place.own_site, node.name) not in forward:
                    following.add(node)
            elif node.name in PASSIVE or (previous and previous.place.group == place.group):
                following.add(node)
            previous = previous if node.name in PASSIVE else node
            if not place.recomputed:
                forward.add((place.own_site, node.name))
        return following

    def _find_factors(self, losses: set[Value]) -> set[Node]:
        """The ops that belong to a derivative although they run with the forward pass, such as 0.5 / sqrt(x).

        Only the backward pass reads them, and they follow the op that they differentiate.
        """
        factors: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node in self._following and not any(value in self.results or value in losses for value in node.outputs):
                readers = [reader for value in node.outputs for reader in self.graph.readers[value]]
                if readers and all(reader.place.transposed or reader in factors for reader in readers):
                    factors.add(node)
        return factors

    def _find_losses(self, factors: set[Node]) -> list[Value]:
        """Find the loss of each backward pass. Such a pass starts with the derivative of the loss's last op."""
        losses: list[Value] = []
        going_forward: list[Node] = []
        for node in self.graph.nodes:
            if node.place.outer_pass == "jvp":
                if node not in factors and any(map(is_float, node.outputs)):
                    going_forward.append(node)
            elif node.place.outer_pass == "transpose" and going_forward and not node.place.recomputed:
                last = next((op for op in reversed(going_forward) if _same_place(op, node)), None)
                if last is not None:
                    sums = set(self.graph.downstream(last.outputs[:1], lambda op: op.name in _SUMS))
                    ends = [value for op in going_forward for value in op.outputs if value in sums]
                    losses.append(next(value for value in reversed(ends) if value.shape == ends[0].shape))
                    going_forward = []
        return [self._unscaled(loss) for loss in losses]

    def _unscaled(self, loss: Value) -> Value:
        """A loss scale may overflow the loss that it multiplies, and that is no fault."""
        node = loss.producer
        if node is None or node.name != "mul":
            return loss
        is_tested = any(op.tests_finiteness and not op.place.derivatives for op in self.graph.nodes)
        if not (self.has_half_precision or (is_tested and len(node.operands) == 2)):
            return loss
        computed = [value for value in node.operands if _is_computed(value)]
        return computed[0] if len(computed) == 1 else loss

    @property
    def has_half_precision(self) -> bool:
        return any(value.dtype == "float16" for node in self.graph.nodes for value in node.outputs)

    @property
    def tests_finiteness(self) -> bool:
        """Whether the step asks if its loss or its gradients are finite."""
        return any(node.tests_finiteness for node in self._readers_after([*self.losses, *self.gradients]))

    @property
    def compares_loss(self) -> bool:
        """As a sampler or a line search does. That is a test too, since a NaN fails every comparison."""
        return any(node.name in _COMPARISONS for node in self._readers_after(self.losses))

    def _readers_after(self, values: list[Value]) -> Iterator[Node]:
        """What reads them outside the derivative, short of another pass through the model."""

        def passes_on(node: Node) -> bool:
            return keeps_floats(node) and node.name not in LAYERS

        later = self.graph.downstream(values, passes_on)
        return (node for value in later for node in self.graph.readers[value] if is_outside_derivatives(node))

    def label(self) -> None:
        """Give each op its phase and its source, and link backward ops to the forward ones."""
        updating = set(upstream(self.derived, is_outside_derivatives))
        earlier: dict[Hashable, list[Node]] = defaultdict(list)
        location = None
        for node in self.graph.nodes:
            place = node.place
            # `jax.checkpoint` drops the frames between its function and the caller.
            node.location = location = place.location or location
            node.library, node.module = place.library, place.module
            if place.transposed or node in self.factors:
                node.phase, node.forward = "backward", self._forward_of(node, earlier)
            elif place.derivatives:
                for key in {place.site, place.own_site, place.group}:
                    earlier[key].append(node)
            elif any(
                value in self.derived or (value in updating and value not in self.feeding) for value in node.outputs
            ):
                node.phase = "update"
                if place.optimizer:
                    node.attrs["optimizer"] = f"the {place.optimizer} optimizer"

    def _forward_of(self, node: Node, earlier: dict[Hashable, list[Node]]) -> Node | None:
        """The forward op that a backward op differentiates, among the `earlier` ones of each site."""
        place = node.place
        candidates = earlier.get(place.site) or earlier.get(place.own_site)
        if not candidates:  # in a custom rule. The user's own rule is the better line to blame.
            candidates = [op for op in earlier.get(place.group, ())[-_CANDIDATES:] if op.location == node.location]
        if not candidates:
            return None
        if place.transposed:
            # One line can run many times. A backward op reads what its own forward op read or made.
            for value in node.operands:
                maker = cast("Node | None", value.producer)
                if maker in self.factors and maker.place.group == place.group:
                    return cast("Node | None", maker.forward)
                for op in (maker, *self.graph.readers[value][:_CANDIDATES]):
                    if op and _is_forward_twin(op, node):
                        return op
        recent = candidates[-_CANDIDATES:]
        recent = [op for op in recent if op.attrs.get("iteration") == node.attrs.get("iteration")] or recent
        return next((op for op in reversed(recent) if op.name not in PASSIVE), recent[-1])


def is_float(value: Value) -> bool:
    return "float" in value.dtype or "complex" in value.dtype


def is_outside_derivatives(node: Node) -> bool:
    return not node.place.derivatives


def keeps_floats(node: Node) -> bool:
    """Whether a NaN can pass through the op, outside any derivative."""
    return is_outside_derivatives(node) and any(map(is_float, node.outputs))


def upstream(starts: Iterable[Value], through: Callable[[Node], bool] = lambda node: True) -> Iterator[Value]:
    """The starts and what they were computed from, nearest first."""

    def operands(value: Value) -> list[Value]:
        node = cast("Node | None", value.producer)
        return node.operands if node and through(node) else []

    return reachable(starts, operands)


def _is_computed(value: Value) -> bool:
    """Whether it is more than an input that was moved or cast."""
    return any(other.producer and other.producer.name not in PASSIVE for other in upstream([value]))


def _same_place(forward: Node, backward: Node) -> bool:
    one, other = forward.place, backward.place
    return one.group == other.group or (other.checkpointed and one.own_site == other.own_site)


def _is_forward_twin(op: Node, backward: Node) -> bool:
    """Whether an op that has been labelled already does forward work at the site of a backward one."""
    is_forward = op.phase == "forward" and not op.place.transposed
    return is_forward and op.name not in PASSIVE and op.place.site == backward.place.site
