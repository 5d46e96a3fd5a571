"""A run is stopped only where that saves something, and what is said of its state is true."""

import sys

import pytest

import whynan
from frameworks.torch.scenarios import program
from support.inprocess import run_script, watch_script

SGD = "optimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
TRAINED = "fit(lambda i: F.mse_loss(model(X[i]), Y[i]))\nmodel.eval()\nX.numpy()[2, 3, 1] = np.nan\n"

HANDLED = {
    "validation tests a Python number": (TRAINED, """
        with torch.no_grad():
            values = [F.mse_loss(model(x), y).item() for x, y in zip(X, Y)]
        print([value for value in values if math.isfinite(value)])
    """),
    "validation builds a graph": (TRAINED, """
        for x, y in zip(X, Y):
            loss = F.mse_loss(model(x), y)
            if math.isnan(loss.item()):
                continue
            print(loss.item())
    """),
    "a function that is not in the file tests the loss": (TRAINED, """
        is_bad = eval("lambda loss: loss != loss")
        with torch.no_grad():
            print([bool(is_bad(F.mse_loss(model(x), y))) for x, y in zip(X, Y)])
    """),
    "predictions are gathered and then masked": (TRAINED, """
        with torch.no_grad():
            parts = [model(x) for x in X]
        print(getattr(torch, "nan" + "mean")(torch.cat(parts)).item())
    """),
    "rows are selected before the loss": (TRAINED, """
        keep = torch.arange(8) != 3
        with torch.no_grad():
            print([F.mse_loss(model(x)[keep], y[keep]).item() for x, y in zip(X, Y)])
    """),
    "only the shape is used": (TRAINED, """
        with torch.no_grad():
            print(model(X[2]).view(1, -1).size(1))
    """),
    "the gradients are cleaned in place": (SGD, """
        X.numpy()[2, 3, 1] = np.nan
        for x in X:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            for p in model.parameters():
                torch.nan_to_num(p.grad, 0, 1e5, -1e5, out=p.grad)
            optimizer.step()
        print(model[0].bias.tolist())
    """),
    "a hand-written update cleans its gradients": ("", """
        X.numpy()[2, 3, 1] = np.nan
        w = torch.ones(4, requires_grad=True)
        for x in X:
            (x @ w).square().mean().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad.nan_to_num()
            w.grad = None
        print(w.tolist())
    """),
    "the optimizer tests its own gradients": ("", """
        class Careful(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    if p.grad.isfinite().all():
                        p -= 0.01 * p.grad
        X.numpy()[2, 3, 1] = np.nan
        fit(lambda i: model(X[i]).square().mean(), optimizer=Careful(model.parameters(), {}))
    """),
    "a scaler skips a corrupt batch": (SGD, """
        X.numpy()[2, 3, 1] = np.nan
        scaler = torch.amp.GradScaler("cpu", 4.0)
        for x in X:
            optimizer.zero_grad()
            loss = model(x).square().mean()
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
        print(loss.item())
    """),
    "a sampler with no optimizer rejects by comparison": ("", """
        def energy(q):
            return (q - 2 * q.log()).sum()
        position, rejected = torch.ones(1), 0
        for _ in range(41):
            q, p = position, 4 * torch.randn(1)
            for _ in range(4):
                q = (q + 0.5 * p).detach().requires_grad_()
                value = energy(q) + 0 * q.sqrt().sum()
                p = p - 0.5 * torch.autograd.grad(value, q)[0]
            if torch.rand(()) < (energy(position) - value).exp():
                position = q.detach()
            rejected += value.item() != value.item()
        assert rejected
        print(position.item())
    """),
    "a sweep breaks off its last trial": ("", """
        for rate in (0.01, 1e9):
            net = nn.Linear(4, 3)
            optimizer = torch.optim.SGD(net.parameters(), rate)
            for x, y in zip(X, Y):
                loss = F.mse_loss(net(x), y)
                if not math.isfinite(loss.item()):
                    break
                optimizer.zero_grad(); loss.backward(); optimizer.step()
            print(rate, loss.item())
    """),
    "an ignored block ruins a copy": ("import whynan\n", """
        net = copy.deepcopy(model)
        with whynan.ignore():
            fit(lambda i: F.mse_loss(net(X[i]), Y[i]), net, torch.optim.SGD(net.parameters(), 1e30))
        fit(lambda i: F.mse_loss(model(X[i]), Y[i]))
    """),
    "the line of the origin is ignored": ("", """
        def loss_of(i):
            return (model(X[i]).exp() * (i != 2)).log().mean()  # whynan: ignore
        fit(loss_of)
    """),
}  # fmt: skip


def script(start, body):
    return program(start) + program(body).removeprefix(program(""))


UNSEEN = (
    "an ignored block ruins a copy",
    "the line of the origin is ignored",
)
UPDATES_ALL_THE_SAME = ("the gradients are cleaned in place", "a hand-written update cleans its gradients")


@pytest.mark.parametrize("name", HANDLED)
def test_a_program_that_handles_the_value_goes_on_unchanged(name, tmp_path):
    plain, watched = run_script(tmp_path, script(*HANDLED[name])), watch_script(tmp_path, script(*HANDLED[name]))
    assert (plain.error, watched.error) == (None, None), watched.stderr
    levels = set() if name in UNSEEN else {"warning" if name in UPDATES_ALL_THE_SAME else "note"}
    assert {finding.level for finding in watched.findings} == levels, watched.stderr
    assert watched.stdout == plain.stdout != ""


IGNORED = {
    "a loss that is printed": "print(F.mse_loss(model(x), y).item())",
    "classes": "print((model(x).argmax(1) == 0).sum().item())",
    "a running total": "total = F.mse_loss(model(x), y) + 1",
    "rows that are sliced, but not the bad one": "print(model(x)[:5].tolist())",
}


@pytest.mark.parametrize("name", IGNORED)
def test_an_evaluation_that_takes_no_notice_gets_one_finding_and_runs_to_its_end(name, tmp_path):
    body = f"for x, y in zip([*X] * 3, [*Y] * 3):\n    with torch.no_grad():\n        {IGNORED[name]}\nprint('end')\n"
    watched = watch_script(tmp_path, script(TRAINED, body))
    assert watched.error is None and watched.stdout.endswith("end\n")
    assert [(finding.level, finding.cause, finding.count) for finding in watched.findings] == [("note", "bad-input", 3)]
    (line,) = watched.stderr.splitlines()
    assert line.startswith("whynan: note: ") and "(bad-input; 3 times, from step 6; record 19 of `X`)" in line


@pytest.mark.parametrize("variable", ["val_loss", "val_err", "x"])
def test_the_name_of_a_variable_decides_nothing(variable, tmp_path):
    body = f"""
        with torch.no_grad():
            {variable} = (model(X[0]) - Y[0])[:0].abs().mean().item()
    """
    watched = watch_script(tmp_path, script(TRAINED, body))
    assert watched.error is None
    assert [(finding.level, finding.cause) for finding in watched.findings] == [("note", "empty-reduction")]


def test_a_running_total_is_not_taken_for_bad_data(tmp_path):
    body = """
        total = torch.zeros(())
        with torch.no_grad():
            for i in range(6):
                total = total + (model(X[0]).exp() * (i != 1)).log().mul(0).mean()
                print(total.item())
    """
    findings = watch_script(tmp_path, script(TRAINED, body)).findings
    assert [(finding.cause, finding.count) for finding in findings] == [("log-of-zero", 1)]


def test_a_value_that_comes_in_every_step_is_counted_and_seldom_diagnosed(tmp_path, monkeypatch):
    import whynan.runtime.pipeline

    diagnoses, examine = [], whynan.runtime.pipeline.examine
    monkeypatch.setattr(whynan.runtime.pipeline, "examine", lambda *a, **k: diagnoses.append(1) or examine(*a, **k))
    body = "with torch.no_grad():\n    for _ in range(60):\n        model(X[2])[:3].sum().item()\n"
    watched = watch_script(tmp_path, script(TRAINED, body))
    assert ([finding.count for finding in watched.findings], len(diagnoses)) == ([60], 10)


GETS_NOWHERE = {
    "its loss": """
        for i in range(40):
            loss = (model(X[i % 6]).exp() * (i < 2)).log().mean()
            if not loss.isfinite():
                continue
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """,
    "its gradients": """
        for i in range(40):
            (model(X[i % 6]).exp() * (i < 2)).log().clamp_min(-9).mean().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            optimizer.zero_grad()
    """,
}


@pytest.mark.parametrize("name", GETS_NOWHERE)
def test_a_program_that_throws_every_step_away_gets_a_finding(name, tmp_path):
    watched = watch_script(tmp_path, script(SGD, GETS_NOWHERE[name]))
    assert isinstance(watched.error, whynan.NonFiniteError)
    assert ".log()" in watched.line
    assert "has thrown away" in watched.finding.notes[-1]


NEVER_STOPS = {
    "the last few steps are dropped": """
        for i in range(6):
            loss = (model(X[i]).exp() * (i < 2)).log().mean()
            if not loss.isfinite():
                continue
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """,
    "every evaluation is dropped": """
        model.eval()
        with torch.no_grad():
            for i in range(40):
                if not F.mse_loss((model(X[0]) * 0).abs().log(), Y[0]).isfinite():
                    continue
    """,
    "a validation that builds a graph in training mode": """
        for i in range(40):
            print((model(X[0]).exp() * (i < 2)).log().mul(0).mean().item())
    """,
    "a sampler on a model that no optimizer has": """
        net = nn.Linear(4, 3)
        for i in range(40):
            print((net(X[0]).exp() * 0).log().mul(0).mean().item())
    """,
}


@pytest.mark.parametrize("name", NEVER_STOPS)
def test_only_training_steps_in_a_row_stop_a_run(name, tmp_path):
    watched = watch_script(tmp_path, script(SGD, NEVER_STOPS[name]))
    assert (watched.error, watched.finding.level, watched.finding.cause) == (None, "note", "log-of-zero")
    assert ".log()" in watched.line


def test_a_hand_written_update_is_taken_back_when_a_later_write_is_not_finite(tmp_path):
    body = """
        first, second = sys.kept = torch.ones(4, requires_grad=True), torch.zeros(1, requires_grad=True)
        ((X[0] @ first).mean() + second.sqrt().sum()).backward()
        with torch.no_grad():
            for weight in (first, second):
                weight -= 0.1 * weight.grad
    """
    finding = watch_script(tmp_path, program(body)).finding
    assert (finding.cause, finding.weights) == ("singular-gradient", "intact")
    assert [weight.tolist() for weight in vars(sys).pop("kept")] == [[1.0] * 4, [0.0]]


def test_an_infinite_loss_with_finite_gradients_does_not_cut_the_run_short(tmp_path):
    watched = watch_script(tmp_path, program("Y.numpy()[2, 0] = np.inf\nfit(lambda i: F.l1_loss(model(X[i]), Y[i]))"))
    assert (watched.error, watched.finding.level, watched.stderr.count("warning[bad-input]")) == (None, "warning", 1)
    assert watched.stdout.startswith("final")
    assert "the gradients were finite" in watched.finding.state


@pytest.mark.parametrize("order", ["{log}; {step}", "{step}; {log}"])
def test_a_loss_that_a_scaler_skips_gets_one_note(order, tmp_path):
    turn = order.format(log="total += loss.item()", step="scaler.scale(loss).backward(); scaler.step(optimizer)")
    body = f"""
        X.numpy()[2, 3, 1] = np.nan
        scaler, total = torch.amp.GradScaler("cpu", 4.0), 0
        for x in X:
            loss = model(x).square().mean()
            {turn}; scaler.update(); optimizer.zero_grad()
        print(total)
    """
    watched = watch_script(tmp_path, script(SGD, body))
    assert (watched.stdout, watched.finding.cause, watched.finding.step) == ("nan\n", "bad-input", 2)
    assert [(finding.level, finding.count) for finding in watched.findings] == [("note", 1)]


def test_nan_inside_a_librarys_generation_loop_gets_a_finding(tmp_path, to_the_end):
    pytest.importorskip("transformers")
    body = """
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
        net = LlamaForCausalLM(LlamaConfig(**sizes)).eval()
        net.model.norm.register_forward_hook(lambda module, given, result: result.sqrt())
        print(net.generate(torch.ones(1, 2).long(), max_new_tokens=3, do_sample=False))
    """
    assert watch_script(tmp_path, program(body)).finding.cause == "out-of-domain"


def test_the_second_optimizer_says_that_the_first_has_stepped(tmp_path):
    body = """
        extra = nn.Parameter(torch.ones(3))
        second = torch.optim.SGD([extra], 0.01)
        for i in range(6):
            optimizer.zero_grad(); second.zero_grad()
            (model(X[i]).mean() + (extra * (i != 3)).square().sum().sqrt()).backward()
            optimizer.step(); second.step()
    """
    finding = watch_script(tmp_path, script(SGD, body)).finding
    assert finding.weights == "partly-updated"
    assert "intact" not in finding.state


IN_BACKWARD = """
    sys.kept = model
    optimizers = {p: torch.optim.Adam([p], 0.01) for p in model.parameters()}
    def update(p):
        optimizers[p].step(); optimizers[p].zero_grad()
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(update)
    for i in range(6):
        model[2]((model[0](X[i]) * (i != 3)).square().sqrt()).mean().backward()
"""


@pytest.mark.parametrize("policy", ["stop", "skip"])
def test_an_optimizer_inside_the_backward_pass_is_checked(policy, tmp_path):
    finding = watch_script(tmp_path, program(IN_BACKWARD), on_nan=policy).finding
    assert all(weight.isfinite().all() for weight in vars(sys).pop("kept").parameters())
    assert (finding.cause, finding.step, finding.weights) == ("singular-gradient", 3, "partly-updated")


def test_skip_holds_an_optimizer_that_takes_no_gradient_for_zeros(tmp_path):
    body = """
        class Decaying(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    gradient = torch.zeros_like(p) if p.grad is None else p.grad
                    momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                    p.mul_(0.99).sub_(0.01 * momentum.lerp_(gradient, 0.1))
        X.numpy()[2, 3, 1] = np.nan
        rows = {}
        fit(lambda i: model(X[rows[i]]).square().mean(), model, Decaying(model.parameters(), dict()), len(rows))
    """
    watched = watch_script(tmp_path, program(body.format([0, 1, 2, 3])), on_nan="skip")
    assert watched.stdout == run_script(tmp_path, program(body.format([0, 1, 3]))).stdout


def test_the_history_of_a_fused_optimizer_under_a_scaler_is_unscaled(tmp_path):
    body = """
        scaler, optimizer = torch.amp.GradScaler("cpu", 1024.0), torch.optim.Adam(model.parameters(), fused={})
        for i in range(12):
            optimizer.zero_grad()
            loss = (model(X[i % 6]).exp() * (i < 4)).log().square().mean()
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
    """
    fused, plain = (watch_script(tmp_path, program(body.format(flag))).finding.trend for flag in (True, False))
    assert fused.gradient_norm[:4] == pytest.approx(plain.gradient_norm[:4], rel=1e-3)


def test_nan_in_a_loaded_optimizer_state_is_stopped_before_it_reaches_the_weights(tmp_path):
    body = """
        optimizer = torch.optim.Adam(model.parameters())
        fit(lambda i: model(X[i]).sum(), optimizer=optimizer, steps=3)
        state = copy.deepcopy(optimizer.state_dict())
        state["state"][2]["exp_avg"].numpy()[1, 1] = np.nan
        optimizer.load_state_dict(state)
        fit(lambda i: model(X[i]).sum(), optimizer=optimizer)
    """
    finding = watch_script(tmp_path, program(body)).finding
    assert (finding.cause, finding.step, finding.weights) == ("bad-weights", 3, "intact")
    assert "`exp_avg` of `2.weight`" in finding.title
