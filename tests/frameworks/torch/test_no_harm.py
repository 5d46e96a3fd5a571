"""Healthy programs, full of harmless NaN and Inf or of unusual PyTorch, run as if unwatched."""

import gc
import weakref

import pytest
import torch
from torch import nn

import whynan
from frameworks.torch.scenarios import program
from support.inprocess import run_script, watch_script

HEALTHY = {
    "labels masked before the loss": """
        Y[:, 0] = math.nan
        fit(lambda i: F.mse_loss(model(X[i])[~Y[i].isnan()], Y[i][~Y[i].isnan()]))
    """,
    "the loop skips its own bad batches": """
        X[1, 0] = X[5, 0] = math.nan
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in X:
            loss = model(x).sum()
            if not loss.isfinite():
                continue
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        print(model[0].bias.sum().item())
    """,
    "the loop drops its own bad gradients": """
        X[1, 0] = math.nan
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in X:
            model(x).sum().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
        print(model[0].bias.sum().item())
    """,
    "a hook cleans the gradients": """
        for p in model.parameters():
            p.register_hook(torch.nan_to_num)
        fit(lambda i: (model(X[i]) * 0).square().sqrt().mean())
    """,
    "metrics of an empty group": """
        best_loss = torch.tensor(math.inf)
        with torch.no_grad():
            out = model(X[0])
            print(F.l1_loss(out[:0], Y[0][:0]).item(), out[:0].mean().item())
            print(best_loss.item())
            loss = F.mse_loss(out, Y[0]) + 100
            print(loss.exp().item(), (out.argmax(1) == 7)[:0].float().mean().item())
    """,
    "the Transformer layers keep their fast path": """
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).eval()
        padding = torch.arange(8) >= torch.tensor([8, 3, 5, 8, 2, 7])[:, None]
        with torch.no_grad():
            print(encoder(X, src_key_padding_mask=padding).tolist(), layer.eval()(X).tolist())
    """,
    "function transforms": """
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x).square().sum()
        parameters = {name: p.detach() for name, p in model.named_parameters()}
        for x in X:
            each = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
            parameters = {name: p - 0.01 * each[name].mean(0) for name, p in parameters.items()}
        print(parameters["0.bias"].tolist(), torch.func.jacrev(model.eval())(X[0, 0]).tolist())
    """,
    "tracing, exporting, copying and saving": """
        fit(lambda i: model(X[i]).sum())
        model.eval()
        print(torch.jit.trace(model, X[0]).inlined_graph.str().count("aten::"), torch.jit.script(model)(X[0]).tolist())
        print(torch.fx.symbolic_trace(model).code, torch.export.export(model, (X[0],)).module()(X[0]).tolist())
        torch.save([copy.deepcopy(model), model(X[0]).detach()], "saved.pt")
        print(b"whynan" in open("saved.pt", "rb").read())
    """,
    "swapping tensors": """
        fit(lambda i: model(X[i]).sum())
        model(X[0]).sum().backward()
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            print(model.double()[0].weight.grad.dtype)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
    """,
    "devices, lazy modules and parametrizations": """
        with torch.device("meta"):
            print(nn.Linear(4, 3)(torch.empty(2, 4)).shape)
        with torch.device("cpu"):
            net = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.ReLU(True), nn.Linear(5, 3))
            nn.utils.parametrizations.spectral_norm(net[3])
            net(X[0])
            fit(lambda i: net(X[i]).square().mean(), net)
    """,
    "a tensor subclass": """
        class Tagged(torch.Tensor):
            pass
        print(type(model(X[0].as_subclass(Tagged))).__name__)
        fit(lambda i: model(X[i].as_subclass(Tagged)).sum())
    """,
    "a fused optimizer under a scaler": """
        scaler, optimizer = torch.amp.GradScaler("cpu", 2.0**22), torch.optim.Adam(model.parameters(), fused=True)
        for i in range(18):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.half):
                loss = F.mse_loss(model(X[i % 6]), Y[i % 6])
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
        print(scaler.get_scale(), model[0].bias.tolist())
    """,
    "averaged weights and random draws": """
        average = torch.optim.swa_utils.AveragedModel(model)
        def loss_of(i):
            average.update_parameters(model)
            return F.dropout(model(X[i] + torch.randn(8, 4))).sum()
        fit(loss_of)
        print(average(X[0]).tolist(), torch.rand(1).item())
    """,
}


SWALLOWS_A_NAN = (
    "the loop skips its own bad batches",
    "the loop drops its own bad gradients",
    "metrics of an empty group",
)


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.filterwarnings("ignore")
def test_a_healthy_program_prints_the_same(name, tmp_path):
    plain, watched = run_script(tmp_path, program(HEALTHY[name])), watch_script(tmp_path, program(HEALTHY[name]))
    assert (plain.error, watched.error) == (None, None), watched.stderr
    assert {finding.level for finding in watched.findings} == ({"note"} if name in SWALLOWS_A_NAN else set())
    assert watched.stdout == plain.stdout != ""


@pytest.mark.parametrize(
    "failure",
    ["{}['key']", "scores @ torch.ones(5, 5)", "assert scores.shape[0] == 99", "assert (scores > 9).all()"],
)
def test_an_unrelated_error_beside_a_mask_is_no_finding(failure, tmp_path):
    body = f"scores = model(X[0]).masked_fill(Y[0] > 1, -math.inf)\n{failure}\n"
    watched = watch_script(tmp_path, program(body))
    assert isinstance(watched.error, KeyError | RuntimeError | AssertionError)
    assert watched.findings == []


def test_leaving_the_block_removes_every_hook():
    def hooks():
        owners = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, torch.autograd.Function)
        functions = (torch.compile, torch.utils.swap_tensors)
        return [dict(vars(owner)) for owner in owners], functions, torch.overrides.has_torch_function([torch.ones(1)])

    torch.optim.SGD(nn.Linear(1, 1).parameters())  # the first optimizer imports Dynamo, which has patches of its own
    before = hooks()
    with whynan.watch():
        assert hooks() != before
    assert hooks() == before


@pytest.mark.parametrize("training", [True, False])
def test_no_activation_and_no_old_batch_is_kept(training):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    batches = []
    with whynan.watch(), torch.set_grad_enabled(training):
        for _ in range(8):
            batch = torch.from_numpy(torch.ones(2, 4).numpy().copy())
            batches.append(weakref.ref(batch))
            hidden = model(batch) + 1
            activation, loss = weakref.ref(hidden), hidden.sum()
            del hidden
            assert activation() is None
            if training:
                loss.backward()
                optimizer.step()
        gc.collect()
        assert [batch() is None for batch in batches[:6]] == [True] * 6


def test_a_compiled_model_still_compiles_into_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with whynan.watch() as run:
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
        compiled = torch.compile(lambda x: model(x).sum(), backend=backend, fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            compiled(torch.randn(2, 4)).backward()
            optimizer.step()
    assert (len(graphs), run.steps) == (1, 4)


def test_a_diagnosis_changes_no_state_of_the_program():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters())

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return [tensor.numpy().tobytes() for tensor in tensors]

    with whynan.watch():
        model(torch.randn(8, 4)).square().sqrt().sum().backward()
        before = state()
        with pytest.raises(whynan.NonFiniteError) as caught:
            optimizer.step()
        assert state() == before
    assert caught.value.finding.cause == "singular-gradient"


def test_a_fault_that_does_not_come_back_is_unknown():
    model = nn.Linear(4, 1)
    with whynan.watch(), pytest.raises(whynan.NonFiniteError) as caught:
        model(torch.randn(8, 4)).sum().backward()
        model.bias.grad.numpy()[0] = float("nan")  # as a flipped bit would
        torch.optim.SGD(model.parameters()).step()
    assert caught.value.finding.cause == "unknown"
    assert "hardware" in caught.value.finding.notes[-1]
