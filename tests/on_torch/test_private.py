"""What the adapter assumes of PyTorch's private API."""

import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode, has_torch_function

from whynan.frameworks.torch import private


def test_our_mode_sits_beneath_the_users_and_survives_their_exit():
    ours = BaseTorchFunctionMode()
    with torch.device("cpu"), BaseTorchFunctionMode():
        private.add_mode(ours)
    assert has_torch_function([torch.ones(1)])
    with private.functions_unhooked():
        assert not has_torch_function([torch.ones(1)])
    assert private.remove_mode(ours) and not private.remove_mode(ours)


def test_our_mode_gives_way_to_the_default_device():
    ours = BaseTorchFunctionMode()
    torch.set_default_device("cpu")
    private.add_mode(ours)
    torch.set_default_device(None)
    assert private.remove_mode(ours)


def test_a_backward_node_carries_its_forward_ops_number():
    x, seen = torch.ones(1, requires_grad=True), []
    number = private.next_sequence_number()
    y = x.exp()
    y.register_hook(lambda _: seen.append((private.in_backward(), private.sequence_number(private.running_node()))))
    y.backward()
    assert seen == [(True, number)]
    assert not private.in_backward()


def test_views_share_a_storage_key():
    x = torch.ones(4)
    assert private.storage_key(x) == private.storage_key(x[2:]) != private.storage_key(x.clone())
    assert private.is_view(x[2:]) and not private.is_view(x)
    assert private.negated_view(x).sum() == -4


def test_every_module_call_passes_through_the_patched_method(monkeypatch):
    monkeypatch.setattr(nn.Module, private.MODULE_CALL, lambda self, x: "seen")
    assert nn.ReLU()(1) == "seen"
    assert isinstance(nn.MSELoss(), private.LOSS_MODULE)


def test_a_compiled_module_gives_up_its_original():
    model = nn.ReLU()
    assert private.uncompiled(torch.compile(model, backend="eager")) is model
    assert private.uncompiled(model) is None


def test_the_unhooked_step_calls_no_hook():
    optimizer, calls = torch.optim.SGD(nn.Linear(1, 1).parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    private.unhooked_step(optimizer)(optimizer)
    assert calls == []


def test_transforms_and_autocast_are_recognised():
    inside = []
    torch.vmap(lambda x: inside.append(private.is_transforming()) or x)(torch.ones(2))
    with torch.autocast("cpu"):
        inside.append(private.any_autocast_enabled())
    assert inside == [True, True]
    assert not private.is_transforming() and not private.any_autocast_enabled()


def test_a_chained_scheduler_names_its_parts():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    parts = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
    assert private.child_schedulers(torch.optim.lr_scheduler.ChainedScheduler(parts)) == parts


def test_foreach_copies_keep_dtype_and_value_in_memory_of_their_own():
    originals = [torch.tensor([-0.0, 1e-45, torch.inf]), torch.tensor(2**60 + 1)]
    copies = private.foreach_copies(originals)
    assert [(copy.dtype, copy.numpy().tobytes()) for copy in copies] == [
        (t.dtype, t.numpy().tobytes()) for t in originals
    ]
    assert not {private.storage_key(t) for t in copies} & {private.storage_key(t) for t in originals}
