"""What the adapter assumes of PyTorch's private API."""

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode, has_torch_function
from torch.utils import checkpoint

from whynan.frameworks.torch import compat


def test_our_mode_sits_beneath_the_users_and_survives_their_exit():
    ours = BaseTorchFunctionMode()
    with torch.device("cpu"), BaseTorchFunctionMode():
        compat.add_mode(ours)
    assert has_torch_function([torch.ones(1)])
    with compat.functions_unhooked():
        assert not has_torch_function([torch.ones(1)])
    assert compat.remove_mode(ours) and not compat.remove_mode(ours)


def test_our_mode_gives_way_to_the_default_device():
    ours = BaseTorchFunctionMode()
    torch.set_default_device("cpu")
    compat.add_mode(ours)
    assert compat.is_alone(ours)
    torch.set_default_device(None)
    assert compat.remove_mode(ours)


def test_a_backward_node_carries_its_forward_ops_number():
    x, seen = torch.ones(1, requires_grad=True), []
    number = compat.next_sequence_number()
    y = x.exp()
    y.register_hook(lambda _: seen.append((compat.in_backward(), compat.sequence_number(compat.running_node()))))
    y.backward()
    assert seen == [(True, number)]
    assert not compat.in_backward()


def test_views_share_a_storage_key():
    x = torch.ones(4)
    assert compat.storage_key(x) == compat.storage_key(x[2:]) != compat.storage_key(x.clone())
    assert compat.is_view(x[2:]) and not compat.is_view(x)
    assert compat.negated_view(x).sum() == -4


def test_a_modules_entry_is_what_pytorchs_own_call_runs(monkeypatch):
    monkeypatch.setattr(nn.Module, compat.MODULE_CALL, lambda self, x: "seen")
    module = nn.ReLU()
    assert module(1) == compat.module_entry(module)(1) == "seen"
    assert compat.is_own_module_call(nn.Module.__call__)
    monkeypatch.setattr(torch, "compile", lambda function: lambda x: "compiled")
    module.compile()
    assert module(1) == compat.module_entry(module)(1) == "compiled"
    assert isinstance(nn.MSELoss(), compat.LOSS_MODULE)


def test_a_compiled_module_gives_up_its_original():
    model = nn.ReLU()
    assert compat.uncompiled(torch.compile(model, backend="eager")) is model
    assert compat.uncompiled(model) is None


def test_the_unhooked_step_calls_no_hook():
    optimizer, calls = torch.optim.SGD(nn.Linear(1, 1).parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    compat.unhooked_step(optimizer)(optimizer)
    assert calls == []


def test_transforms_and_autocast_are_recognised():
    inside = []
    torch.vmap(lambda x: inside.append(compat.is_transforming()) or x)(torch.ones(2))
    with torch.autocast("cpu"):
        inside.append(compat.any_autocast_enabled())
    assert inside == [True, True]
    assert not compat.is_transforming() and not compat.any_autocast_enabled()


def test_fake_tensors_and_traced_code_are_not_to_be_read():
    inside = []
    with FakeTensorMode():
        inside += [compat.is_transforming(), compat.is_fake(torch.ones(1))]
    make_fx(lambda x: inside.append(compat.is_transforming()) or x + 1)(torch.ones(1))
    assert inside == [True, True, True] and not compat.is_fake(torch.ones(1))


def test_only_the_default_device_outlasts_the_other_modes():
    ours = BaseTorchFunctionMode()
    with ours:
        assert compat.is_alone(ours)
        with torch.device("meta"), compat.function_modes_off():
            assert torch.ones(1).is_meta and compat.has_modes() == 1
        assert compat.is_alone(ours)


def test_writes_are_counted_and_hooks_are_listed():
    tensor = torch.ones(1)
    assert (compat.version(tensor), compat.version(tensor.add_(1))) == (0, 1)
    tensor.requires_grad_().register_hook(abs)
    assert compat.backward_hooks(tensor) == [abs]
    with nn.modules.module.register_module_forward_hook(print):
        assert [list(table.values()) for table in compat.global_forward_hooks()] == [[], [print]]


def test_a_chained_scheduler_names_its_parts():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    parts = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
    assert compat.child_schedulers(torch.optim.lr_scheduler.ChainedScheduler(parts)) == parts


def test_foreach_copies_keep_dtype_and_value_in_memory_of_their_own():
    originals = [torch.tensor([-0.0, 1e-45, torch.inf]), torch.tensor(2**60 + 1)]
    copies = compat.foreach_copies(originals)
    assert [(copy.dtype, copy.numpy().tobytes()) for copy in copies] == [
        (t.dtype, t.numpy().tobytes()) for t in originals
    ]
    assert not {compat.storage_key(t) for t in copies} & {compat.storage_key(t) for t in originals}


def test_a_loader_numbers_its_batches():
    for workers, ahead in ((0, 1), (1, 3)):
        iterator = iter(torch.utils.data.DataLoader(range(40), 4, num_workers=workers))
        next(iterator)
        assert isinstance(iterator, compat.LOADER_ITERATOR) and compat.NEXT_KEYS in vars(compat.LOADER_ITERATOR)
        assert (compat.batch_handed_out(iterator, []), compat.batches_asked_for(iterator)) == (0, ahead)
    assert compat.dataset_of(iterator) == range(40)
    assert not compat.has_dispatch_modes()


def test_the_innermost_dispatch_mode_can_be_asked_for():
    with compat.TorchDispatchMode() as mode:
        assert compat.dispatch_mode() is mode
    assert compat.dispatch_mode() is None


def test_a_checkpoint_runs_its_function_between_two_steps_of_a_generator(monkeypatch):
    events, original = [], getattr(checkpoint, compat.CHECKPOINT_STEPS)

    def steps(*args, **kwargs):
        events.append("before")
        yield from original(*args, **kwargs)
        events.append("after")

    monkeypatch.setattr(checkpoint, compat.CHECKPOINT_STEPS, steps)
    checkpoint.checkpoint(events.append, "inside", use_reentrant=False)
    assert events == ["before", "inside", "after"]
