"""Each cause, in the many ways that people write it."""

import pytest

from frameworks.torch.scenarios import one_loss, program
from support.inprocess import watch_script

FORWARD, BACKWARD = "forward", "backward"

LOSSES = [
    ("log-of-zero", FORWARD, "-torch.log(out.sigmoid() * gate).mean()"),
    ("log-of-zero", FORWARD, "torch.log1p(gate - 1).mean() + out.mean()"),
    ("log-of-zero", FORWARD, "-torch.xlogy(y.abs(), out.softmax(1) * gate).mean()"),
    ("log-of-zero", FORWARD, "-(1 - (out + 40 * (1 - gate)).sigmoid()).log().mean()"),
    ("log-of-zero", FORWARD, "F.kl_div((out.softmax(1) * gate).log(), y.softmax(1), reduction='batchmean')"),
    ("log-of-zero", FORWARD, "-torch.logdet(torch.diag(out[:, 0].exp() * gate[:, 0]))"),
    ("log-of-zero", FORWARD, "torch.log((out.exp() * gate).half() + 1e-9).float().mean()"),
    ("out-of-domain", FORWARD, "torch.sqrt(out.abs() + 1 - 9 * (1 - gate)).mean()"),
    ("out-of-domain", FORWARD, "torch.acos(out.tanh() / 2 + 2 * (1 - gate)).mean()"),
    ("out-of-domain", FORWARD, "F.kl_div(out.log_softmax(1), y.softmax(1) - 2 * (1 - gate), reduction='sum')"),
    ("out-of-domain", FORWARD, "((out.exp() * (2 * gate - 1)) ** 1.5).mean()"),
    ("out-of-domain", FORWARD, "torch.logdet(torch.diag(out[:, 0].exp() * (2 * gate[:, 0] - 1)))"),
    ("divide-by-zero", FORWARD, "(out / gate).mean()"),
    ("divide-by-zero", FORWARD, "(out * (1 / gate)).mean()"),
    ("divide-by-zero", FORWARD, "(out * gate.rsqrt()).mean()"),
    ("divide-by-zero", FORWARD, "(out * gate ** -0.5).mean()"),
    ("divide-by-zero", FORWARD, "((out * gate) / (out * gate).norm(dim=1, keepdim=True)).mean()"),
    ("divide-by-zero", FORWARD, "F.normalize((out * gate).half(), dim=1).float().mean()"),
    ("divide-by-zero", FORWARD, "F.layer_norm(out * gate, (3,), eps=0).square().mean()"),
    ("divide-by-zero", FORWARD, "(out / gate / gate).mean()"),
    ("empty-reduction", FORWARD, "out[gate[:, 0] >= 1 + (i == 3)].mean()"),
    ("empty-reduction", FORWARD, "out[: 1 if i == 3 else 8].std(0).mean()"),
    ("empty-reduction", FORWARD, "F.mse_loss(out[: 0 if i == 3 else 8], y[: 0 if i == 3 else 8])"),
    ("empty-reduction", FORWARD, "F.cross_entropy(out[: 0 if i == 3 else 8], labels[i][: 0 if i == 3 else 8])"),
    ("empty-reduction", FORWARD, "F.cross_entropy(out, labels[i], weight=torch.full((3,), float(i != 3)))"),
    ("overflow", FORWARD, "torch.exp(out + 200 * (1 - gate)).mean()"),
    ("overflow", FORWARD, "(out + 1e5 * (1 - gate)).half().float().mean()"),
    ("overflow", FORWARD, "(out + 300 * (1 - gate)).half().square().float().mean()"),
    ("overflow", FORWARD, "F.mse_loss(out, y + 1e25 * (1 - gate))"),
    ("overflow", FORWARD, "F.poisson_nll_loss(out + 200 * (1 - gate), y.abs())"),
    ("overflow", FORWARD, "(1 / (1 + torch.exp(out + 200 * (1 - gate)))).mean()"),
    ("singular-gradient", BACKWARD, "(out * gate).square().sum(1).sqrt().mean()"),
    ("singular-gradient", BACKWARD, "torch.acos((out * gate).cos()).mean()"),
    ("singular-gradient", BACKWARD, "((out * gate).abs() ** 0.3).mean()"),
    ("singular-gradient", BACKWARD, "torch.where(gate > 0, (out.square() * gate).sqrt(), 0).mean()"),
    ("singular-gradient", BACKWARD, "torch.linalg.svd(out[4:7] * float(i != 3))[0][0].sum()"),
    ("singular-gradient", BACKWARD, "torch.view_as_real(torch.complex(out * gate, out * gate).sqrt()).mean()"),
    ("masked-branch", BACKWARD, "torch.where(gate > 0, out / gate, 0).mean()"),
    ("masked-branch", BACKWARD, "torch.where(gate > 0, (out + 200 * (1 - gate)).exp().log1p(), out).mean()"),
    ("masked-branch", BACKWARD, "(out.exp() * (2 * gate - 1)).sqrt().masked_fill(gate == 0, 0).mean()"),
    ("masked-branch", BACKWARD, "torch.nan_to_num((out * gate) / gate).mean()"),
    ("masked-branch", BACKWARD, "((out * gate) / gate).nanmean()"),
    ("masked-branch", BACKWARD, "(out.exp() * gate).log().clamp_min(-100).mean()"),
    ("masked-branch", BACKWARD, "(out / gate)[:4].mean()"),
    ("fully-masked", FORWARD, "out.masked_fill(gate == 0, -math.inf).softmax(1)[:, 0].mean()"),
    ("fully-masked", FORWARD, "F.cross_entropy(out + torch.where(gate > 0, 0, -math.inf), labels[i])"),
    ("fully-masked", FORWARD, "out.masked_fill(gate == 0, -math.inf).logsumexp(1).mean()"),
    ("fully-masked", FORWARD, "((e := out.masked_fill(gate == 0, -math.inf).exp()) / e.sum(1, True))[:, 0].mean()"),
    ("inf-arithmetic", FORWARD, "(out.masked_fill(gate == 0, math.inf) * gate).mean()"),
    ("inf-arithmetic", FORWARD, "out.masked_fill(gate == 0, -math.inf).mean()"),
    (
        "inf-arithmetic",
        FORWARD,
        "F.cross_entropy(out.masked_fill(F.pad(gate == 0, (0, 2)), -math.inf), labels[i] * 0 + 1, label_smoothing=0.1)",
    ),
    (
        "inf-arithmetic",
        FORWARD,
        "((s := out.masked_fill(F.pad(gate == 0, (0, 2)), -math.inf)).softmax(1) * s.log_softmax(1)).sum()",
    ),
]


def assert_blames_the_mark(watched, cause, phase, step):
    finding = watched.finding
    expected = (cause, phase or finding.phase, finding.step if step is None else step)
    assert (finding.cause, finding.phase, finding.step) == expected, watched.stderr
    assert watched.line.endswith("# here"), watched.stderr


@pytest.mark.parametrize(("cause", "phase", "expression"), LOSSES, ids=[row[2][:60] for row in LOSSES])
def test_a_fault_in_the_loss(cause, phase, expression, tmp_path):
    assert_blames_the_mark(watch_script(tmp_path, program(one_loss(expression))), cause, phase, 3)


PROGRAMS = {
    "nan written into the data": ("bad-input", "input", 4, """
        X[4, 2, 1] = math.nan
        fit(lambda i: F.mse_loss(model(X[i]), Y[i]))  # here
    """),
    "infinity written into the data": ("bad-input", "input", 4, """
        X[4, 2, 1] = math.inf
        model[1] = nn.ReLU()
        fit(lambda i: F.mse_loss(model(X[i]), Y[i]))  # here
    """),
    "a batch spoiled inside the loop": ("bad-input", "input", 4, """
        def loss_of(i):
            x = X[i].clone()
            x[2, 1] = math.nan if i == 4 else 0
            return model(x).sum()  # here
        fit(loss_of)
    """),
    "an infinite target written inside the loop": ("bad-input", "input", 4, """
        def loss_of(i):
            y = Y[i].clone()
            y[2, 1] = math.inf if i == 4 else 0
            return F.mse_loss(model(X[i]), y)  # here
        fit(loss_of)
    """),
    "infinite label": ("bad-input", "input", 2, """
        y = Y.numpy().copy()
        y[2, 0, 0] = np.inf
        def loss_of(i):
            out = model(X[i])
            return F.l1_loss(out, torch.as_tensor(y[i]))  # here
        fit(loss_of)
    """),
    "log of a zero count, long before its batch": ("log-of-zero", "input", 0, """
        counts = X.abs()
        counts[4, 1, 2] = 0
        features = counts.log()  # here
        fit(lambda i: F.mse_loss(model(features[i]), Y[i]))
    """),
    "standardised in place": ("divide-by-zero", "input", 0, """
        X[..., 2] = 1
        X -= X.mean((0, 1))
        X /= X.std((0, 1))  # here
        fit(lambda i: F.mse_loss(model(X[i]), Y[i]))
    """),
    "class weight of an absent class": ("divide-by-zero", "input", 0, """
        weight = 1 / torch.bincount(labels[0] % 2, minlength=3)  # here
        fit(lambda i: F.cross_entropy(model(X[i]), labels[i], weight=weight))
    """),
    "bad checkpoint loaded halfway": ("bad-weights", "input", 6, """
        state = {name: torch.from_numpy(value.numpy().copy()) for name, value in model.state_dict().items()}
        state["2.bias"].numpy()[1] = np.nan
        fit(lambda i: F.mse_loss(model(X[i]), Y[i]))
        model.load_state_dict(state)  # here
        fit(lambda i: F.mse_loss(model(X[i]), Y[i]))
    """),
    "pretrained vector with a gap": ("bad-weights", "input", 3, """
        vectors = np.ones((8, 4), np.float32)
        vectors[3, 1] = np.nan
        table = nn.Embedding.from_pretrained(torch.from_numpy(vectors))
        fit(lambda i: model(table(torch.tensor([i]))).sum())  # here
    """),
    "buffer filled only in part": ("uninitialized", None, 3, """
        torch.use_deterministic_algorithms(True)
        def loss_of(i):
            rows = torch.empty(8, 3)  # here
            count = 7 if i == 3 else 8
            rows[:count] = model(X[i])[:count]
            return rows.mean()
        fit(loss_of)
    """),
    "a parameter from the old constructor": ("uninitialized", None, 0, """
        width = 3
        model[2].bias = nn.Parameter(torch.FloatTensor(width))  # here
        model[2].bias.detach().numpy()[1] = np.nan
        fit(lambda i: model(X[i]).sum())
    """),
    "a parameter copied by the old constructor": ("bad-weights", "input", 0, """
        values = np.array([0, np.nan, 0])
        model[2].bias = nn.Parameter(torch.FloatTensor(values))
        fit(lambda i: model(X[i]).sum())  # here
    """),
    "absurd leftovers in a parameter": ("uninitialized", None, 0, """
        scale = nn.Parameter(torch.empty(3))  # here
        scale.detach().numpy()[:] = 3e30
        fit(lambda i: (model(X[i]) * scale).square().mean())
    """),
    "one step that is far too long": ("divergence", None, 1, """
        model[1] = nn.ReLU()
        fit(lambda i: F.mse_loss(model(X[i]), Y[i]), optimizer=torch.optim.SGD(model.parameters(), 1e20))  # here
    """),
    "hand-written Adam in float16": ("optimizer-epsilon", "update", 0, """
        w = torch.zeros(4, dtype=torch.half, requires_grad=True)
        X[..., 0] = 0
        for x in X.half():
            (x @ w - 1).square().mean().backward()
            with torch.no_grad():
                v = 0.001 * w.grad**2
                w -= 0.01 * w.grad / (v.sqrt() + 1e-8)  # here
            w.grad = None
    """),
    "RMSprop with no epsilon, foreach": ("optimizer-epsilon", "update", 0, """
        X[..., 0] = 0
        optimizer = torch.optim.RMSprop(model.parameters(), eps=0, foreach=True)
        model(X[0]).sum().backward()
        optimizer.step()  # here
    """),
    "Adamax in float16": ("optimizer-epsilon", "update", 0, """
        X[..., 0] = 0
        optimizer = torch.optim.Adamax(model.half().parameters())
        model(X[0].half()).sum().backward()
        optimizer.step()  # here
    """),
    "fused Adam with no epsilon": ("optimizer-epsilon", "update", 0, """
        X[..., 0] = 0
        optimizer = torch.optim.Adam(model.parameters(), eps=0, fused=True)
        model(X[0]).sum().backward()
        optimizer.step()  # here
    """),
    "optimizer of one's own": ("divide-by-zero", "update", 2, """
        class Signed(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p -= 0.01 * p.grad / p.grad.abs()  # here
        X[2, :, 0] = 0
        fit(lambda i: model(X[i]).square().sum(), optimizer=Signed(model.parameters(), {}))
    """),
    "constraint after the step": ("divide-by-zero", "update", 3, """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for i in range(6):
            optimizer.zero_grad()
            model(X[i]).sum().backward()
            optimizer.step()
            with torch.no_grad():
                kept = model[0].weight * (i != 3)
                model[0].weight.copy_(kept / kept.norm(dim=1, keepdim=True))  # here
    """),
    "update through .data": ("singular-gradient", BACKWARD, 3, """
        X[3, 0] = 0
        w = torch.ones(4, requires_grad=True)
        for x in X:
            (x @ w).square().sqrt().sum().backward()  # here
            w.data -= 0.01 * w.grad.data
            w.grad.data.zero_()
    """),
    "update by assigning .data": ("divide-by-zero", "update", 3, """
        X[3] = 0
        w = torch.ones(4, requires_grad=True)
        for x in X:
            (x @ w).sum().backward()
            w.data = w.data - 0.01 * w.grad / w.grad.norm()  # here
            w.grad = None
    """),
    "update by rebinding": ("out-of-domain", FORWARD, 3, """
        w = torch.full((2,), 2.5, requires_grad=True)
        for _ in range(6):
            (g,) = torch.autograd.grad(w.sum() + 0 * w.sqrt().sum(), w)  # here
            w = (w - g).detach().requires_grad_()
    """),
    "LBFGS": ("log-of-zero", FORWARD, 2, """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        for i in range(6):
            def closure():
                optimizer.zero_grad()
                loss = model(X[i]).square().mean() - (model(X[i]).exp() * (i != 2)).log().mean()  # here
                loss.backward()
                return loss
            optimizer.step(closure)
    """),
    "the generator of a GAN": ("singular-gradient", BACKWARD, 7, """
        critic = nn.Linear(3, 1)
        first, second = torch.optim.SGD(critic.parameters(), 0.01), torch.optim.SGD(model.parameters(), 0.01)
        for i in range(6):
            fake = (model(X[i]) * (i != 3)).square().sqrt()  # here
            first.zero_grad(); critic(fake.detach()).mean().backward(); first.step()
            second.zero_grad(); critic(fake).mean().backward(); second.step()
    """),
    "the second optimizer of one backward pass": ("singular-gradient", BACKWARD, 3, """
        extra = nn.Parameter(torch.ones(3))
        first, second = torch.optim.SGD(model.parameters(), 0.01), torch.optim.SGD([extra], 0.01)
        for i in range(6):
            first.zero_grad(); second.zero_grad()
            penalty = (extra * (i != 3)).square().sum().sqrt()  # here
            (model(X[i]).mean() + penalty).backward()
            first.step(); second.step()
    """),
    "state carried from the step before": ("divide-by-zero", None, 2, """
        state = torch.zeros(8, 3)
        def loss_of(i):
            global state
            out = model(X[i]) + state
            state = out.detach() / float(i != 2)  # here
            return out.square().mean()
        fit(loss_of)
    """),
    "a codebook that is updated inside the model": ("bad-weights", "input", 4, """
        class Quantizer(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = model
                self.register_buffer("codes", torch.ones(3))
            def forward(self, x, used):
                out = self.net(x)
                loss = (out - self.codes).square().mean()
                with torch.no_grad():
                    self.codes.copy_((out.sum(0) * used) / used)  # here
                return loss
        quantizer = Quantizer()
        fit(lambda i: quantizer(X[i], torch.tensor(float(i != 3))))
    """),
    "a memory that is read many steps later": ("divide-by-zero", None, 2, """
        memory = torch.zeros(20_000, 4)
        def loss_of(i):
            x = X[i, 0] * (i != 2)
            memory[i] = x / x.norm()  # here
            return model(memory[i - 3]).sum()
        fit(loss_of)
    """),
    "the fast path of a Transformer layer": ("fully-masked", FORWARD, 0, """
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
        padding = torch.arange(8) >= torch.tensor([8, 3, 0, 8, 2, 7])[:, None]
        with torch.no_grad():
            layer(X, src_key_padding_mask=padding)  # here
    """),
    "a negative running variance": ("out-of-domain", None, 0, """
        norm = nn.BatchNorm1d(4).eval()
        norm.running_var[1] = -1
        norm(X[0])  # here
    """),
    "weight normalisation of a pruned row": ("divide-by-zero", FORWARD, 0, """
        model[0].weight.data[2] = 0
        nn.utils.parametrizations.weight_norm(model[0])
        fit(lambda i: model(X[i]).sum())  # here
    """),
    "a recurrence that explodes within one step": ("overflow", None, 3, """
        rnn = nn.RNN(4, 4, nonlinearity="relu")
        rnn.weight_hh_l0.data = 3 * torch.eye(4)
        fit(lambda i: rnn(X[i].abs().repeat(20 if i == 3 else 1, 1))[0].mean().log1p(), rnn)  # here
    """),
    "gradients that are never cleared": ("divergence", None, None, """
        model[1] = nn.Identity()
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for i in range(600):
            F.mse_loss(model(X[i % 6]), Y[i % 6]).backward()  # here
            optimizer.step()
    """),
    "a float16 model that diverges late": ("divergence", None, None, """
        net = nn.Linear(4, 3).half()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        def loss_of(i):
            optimizer.param_groups[0]["lr"] *= 1.03
            return F.mse_loss(net(X[i].half()), Y[i].half())  # here
        fit(loss_of, net, optimizer, steps=400)
    """),
    "a log-variance that runs away": ("divergence", None, None, """
        def loss_of(i):
            out = model(X[i])
            return (out.exp() - out * 50).mean() + (out - Y[i]).square().mean()  # here
        fit(loss_of, optimizer=torch.optim.SGD(model.parameters(), 0.3), steps=60)
    """),
    "a learning rate that is NaN": ("bad-input", "update", 3, """
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for i in range(6):
            optimizer.param_groups[0]["lr"] = math.nan if i == 3 else 0.1
            model(X[i]).sum().backward()
            optimizer.step()  # here
    """),
    "reentrant checkpoint with dropout": ("singular-gradient", BACKWARD, 3, """
        from torch.utils.checkpoint import checkpoint
        def block(x, i):
            return F.dropout(model(x) + 9, 0.5 * (i == 3)).sqrt()  # here
        fit(lambda i: checkpoint(block, X[i].clone().requires_grad_(), i, use_reentrant=True).mean())
    """),
    "a generator of one's own": ("log-of-zero", FORWARD, 3, """
        own = torch.Generator().manual_seed(1)
        def loss_of(i):
            keep = torch.rand(8, 3, generator=own) >= 0.05 * (i == 3)
            return (model(X[i]).exp() * keep).log().mean()  # here
        fit(loss_of)
    """),
    "sparse gradients": ("singular-gradient", BACKWARD, 3, """
        table = nn.Embedding(6, 4, sparse=True)
        table.weight.data[3] = 0
        optimizer = torch.optim.SparseAdam(table.parameters())
        fit(lambda i: table(torch.tensor([i])).square().sum().sqrt(), table, optimizer)  # here
    """),
    "a sparse adjacency matrix": ("divide-by-zero", FORWARD, 3, """
        def loss_of(i):
            out = model(X[i])
            links = torch.eye(8)
            links[2, 2] = float(i != 3)
            return (torch.sparse.mm(links.to_sparse(), out) / links.sum(1, keepdim=True)).mean()  # here
        fit(loss_of)
    """),
    "in a thread": ("log-of-zero", FORWARD, 3, """
        def work():
            try:
                fit(lambda i: (model(X[i]).exp() * (i != 3)).log().mean())  # here
            except FloatingPointError:
                pass
        thread = threading.Thread(target=work)
        thread.start(); thread.join()
    """),
    "attention module with a sequence that is all padding": ("fully-masked", FORWARD, 3, """
        attention = nn.MultiheadAttention(4, 2, batch_first=True)
        def loss_of(i):
            x, padding = X[i][None], torch.full((1, 8), i == 3)
            return attention(x, x, x, key_padding_mask=padding)[0].mean()  # here
        fit(loss_of, attention)
    """),
    "attention module with a float mask from the setup": ("fully-masked", FORWARD, 3, """
        attention, masks = nn.MultiheadAttention(4, 2), torch.zeros(6, 8, 8)
        masks[3, 2] = -math.inf
        fit(lambda i: attention(X[i], X[i], X[i], attn_mask=masks[i])[0].mean(), attention)  # here
    """),
    "a sample from NumPy that is all -inf": ("bad-input", "input", 3, """
        X.numpy()[3, 2] = -np.inf
        def loss_of(i):
            batch = torch.stack([torch.tensor(row) for row in X[i].numpy()])
            return model(batch).square().mean()  # here
        fit(loss_of)
    """),
    "a sparse matrix normalised before training": ("divide-by-zero", "input", 0, """
        links = torch.ones(8, 8).tril(-1)
        scale = links.sum(1).pow(-0.5)  # here
        normalised = (scale[:, None] * links).to_sparse()
        fit(lambda i: torch.sparse.mm(normalised, model(X[i])).mean())
    """),
    "a mask made before training": ("fully-masked", FORWARD, 3, """
        masks = torch.zeros(6, 8, 3)
        masks[:, :, 0] = masks[3, 2] = -math.inf
        fit(lambda i: (model(X[i]) + masks[i]).softmax(1)[:, 1].mean())  # here
    """),
    "an LSTM under autocast": ("bad-input", "input", 3, """
        lstm = nn.LSTM(4, 5, num_layers=2, dropout=0.2)
        X.numpy()[3, 2, 1] = np.nan
        def loss_of(i):
            with torch.autocast("cpu", torch.bfloat16):
                return lstm(X[i][None])[0].float().mean()  # here
        with torch.backends.mkldnn.flags(torch.ops.mkldnn._is_mkldnn_bf16_supported()):  # or older CPUs refuse
            fit(loss_of, lstm)
    """),
    "a scripted module": ("log-of-zero", FORWARD, 3, """
        scripted = torch.jit.trace(model, X[0])
        fit(lambda i: (scripted(X[i]).exp() * (i != 3)).log().mean())  # here
    """),
    "a compiled function that holds the whole step": ("singular-gradient", BACKWARD, 3, """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        @torch.compile(backend="aot_eager")
        def step(x, gate):
            optimizer.zero_grad()
            (model(x) * gate).square().sqrt().mean().backward()  # here
            optimizer.step()
        for i in range(6):
            step(X[i], torch.tensor(float(i != 3)))
    """),
    "gradients that no loss scale cures": ("singular-gradient", BACKWARD, 0, """
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.01)
        for i in range(6):
            optimizer.zero_grad()
            scaler.scale((model(X[i]) * 0).square().sqrt().mean()).backward()  # here
            scaler.step(optimizer); scaler.update()
    """),
    "hand-written evaluation loss": ("log-of-zero", FORWARD, 0, """
        with torch.no_grad():
            for i in range(6):
                loss = -(model(X[i]) * (1 + 999 * (i == 3))).softmax(1).log().mean()  # here
                print(loss.item())
    """),
    "inference mode": ("divide-by-zero", "input", 0, """
        X[5, 1] = 0
        with torch.inference_mode():
            for x in list(X) * 3:
                x = x / x.norm(dim=1, keepdim=True)  # here
                model(x)
    """),
    "the loop breaks on NaN": ("out-of-domain", FORWARD, 3, """
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for i in range(6):
            loss = (model(X[i]).exp() - 99 * (i == 3)).sqrt().mean()  # here
            if torch.isnan(loss):
                break
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """),
    "the loop exits on NaN": ("out-of-domain", FORWARD, 3, """
        def loss_of(i):
            loss = (model(X[i]).exp() - 99 * (i == 3)).sqrt().mean()  # here
            if not math.isfinite(loss.item()):
                sys.exit(1)
            return loss
        fit(loss_of)
    """),
    "an assert on an activation": ("out-of-domain", FORWARD, 3, """
        def loss_of(i):
            hidden = (model(X[i]).exp() - 99 * (i == 3)).sqrt()  # here
            assert not torch.isnan(hidden).any(), "NaN"
            return hidden.mean()
        fit(loss_of)
    """),
    "Normal rejects its mean": ("divide-by-zero", FORWARD, 3, """
        def loss_of(i):
            mean = model(X[i]) * (i != 3) / (i != 3)  # here
            return -torch.distributions.Normal(mean, 1.0).log_prob(Y[i]).mean()
        fit(loss_of)
    """),
    "Categorical rejects its logits": ("fully-masked", FORWARD, 3, """
        def loss_of(i):
            logits = model(X[i]).masked_fill(torch.tensor(i == 3), -math.inf)
            return torch.distributions.Categorical(logits=logits).entropy().mean()  # here
        fit(loss_of)
    """),
    "multinomial rejects its weights": ("overflow", FORWARD, 3, """
        def loss_of(i):
            weights = (model(X[i]) + 200 * (i == 3)).exp()  # here
            torch.multinomial(weights, 1)
            return weights.mean()
        fit(loss_of)
    """),
    "scikit-learn rejects the predictions": ("out-of-domain", FORWARD, 0, """
        from sklearn.metrics import mean_squared_error
        with torch.no_grad():
            predicted = model(X[0]).sqrt()  # here
        mean_squared_error(Y[0].numpy(), predicted.numpy())
    """),
    "anomaly detection raises first": ("singular-gradient", BACKWARD, 3, """
        with torch.autograd.set_detect_anomaly(True):
            fit(lambda i: (model(X[i]) * (i != 3)).square().sqrt().mean())  # here
    """),
    "clipping raises first": ("singular-gradient", BACKWARD, 0, """
        (model(X[0]) * 0).square().sqrt().mean().backward()  # here
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fault_in_a_whole_program(name, tmp_path, to_the_end):
    cause, phase, step, body = PROGRAMS[name]
    assert_blames_the_mark(watch_script(tmp_path, program(body)), cause, phase, step)


SCALER_LOOP = """
scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.01)
{}
scaler.step(optimizer)
"""


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("scaler.scale(model(X[0]).sum())", "backward never ran"),
        ("model(X[0]).sum()", "backward never ran"),
        ("model.requires_grad_(False); scaler.scale(model(X[0].requires_grad_()).sum()).backward()", "frozen"),
        ("scaler.scale(model(X[0]).sum().detach().requires_grad_()).backward()", "detached"),
        ("scaler.scale(copy.deepcopy(model)(X[0]).sum()).backward()", "another model's"),
        ("scaler.scale(model(X[0]).sum()).backward(); model.zero_grad()", "cleared before the step"),
        ("model(X[0]).sum().backward()", "unscaled loss"),
        ("loss = model(X[0]).sum(); scaler.scale(loss); loss.backward()", "unscaled loss"),
    ],
)
def test_a_scaler_without_gradients_is_told_why(body, words, tmp_path):
    finding = watch_script(tmp_path, program(SCALER_LOOP.format(body))).finding
    assert finding.cause == "no-gradients"
    assert words in finding.title
