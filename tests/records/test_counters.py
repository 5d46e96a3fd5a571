"""The program's own step and epoch are read from its loops and from its trainer."""

import pytest

from support.inprocess import watch_script
from whynan.records.counters import counters


def test_the_variables_of_the_loops_that_the_program_is_in():
    step = 99  # left from elsewhere
    global_step = 4000
    for epoch in range(3, 4):
        for batch, (_, loss) in enumerate([("x", 0.5), ("y", 0.25)]):
            global_step += 1
            assert counters() == {"epoch": epoch, "batch": batch, "global_step": 4001 + batch}, (step, loss)


def test_an_attribute_that_the_loop_counts_up():
    class Trainer:
        step = 0

        def run(self):
            while self.step < 7:
                self.step += 1
                found = counters()
            return found

    assert Trainer().run() == {"step": 7}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    finding = watch_script(
        tmp_path,
        """
        import lightning, torch
        rows = torch.rand(32, 2)
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch, index):
                return self.layer(batch).mean()
            def on_train_epoch_end(self):
                rows.numpy()[21, 0] = float("nan")
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        trainer = lightning.Trainer(max_epochs=2, barebones=True, accelerator="cpu")
        trainer.fit(Model(), torch.utils.data.DataLoader(rows, 8))
        """,
    ).finding
    assert finding.counters == {"epoch": 1, "batch_idx": 2, "global_step": 6}
    assert [record.index for record in finding.records] == [21]


def test_a_step_that_is_read_late_has_none(tmp_path):
    pytest.importorskip("jax")
    code = """
        import jax
        update = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: (w**2 / x).sum())(w))
        w = jax.numpy.ones(2)
        for step in range(9):
            w = update(w, float(step != 3))
    """
    finding = watch_script(tmp_path, code).finding
    assert (finding.step, finding.counters) == (3, {})
