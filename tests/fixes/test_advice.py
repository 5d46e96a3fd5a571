import numpy as np
import pytest

from whynan.diagnosis.remedies import propose
from whynan.model.diagnosis import Diagnosis
from whynan.model.finding import Elements, Finding, Location, Trend
from whynan.model.trace import Op, Source, Value

FRAMEWORKS = ["torch", "libtorch", "tensorflow", "keras", "jax", "numpy"]
OPS = {
    "backend-fault": ["conv"],
    "bad-input": ["matmul"],
    "bad-weights": ["matmul"],
    "divergence": ["matmul"],
    "divide-by-zero": ["div", "inverse", "layer_norm"],
    "empty-reduction": ["mean", "nll_loss"],
    "fully-masked": ["softmax"],
    "inf-arithmetic": ["mul"],
    "log-of-zero": ["log", "logit", "ctc_loss", "logdet"],
    "masked-branch": ["log", "div"],
    "optimizer-epsilon": ["div"],
    "out-of-domain": ["sqrt", "acos", "cholesky"],
    "overflow": ["exp", "matmul"],
    "singular-gradient": ["sqrt", "norm", "acos", "eigh"],
    "uninitialized": ["empty"],
}


def titles(finding, **evidence):
    return [fix.title for fix in propose(Diagnosis(finding, **evidence))]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_cause_gets_advice_and_none_of_it_claims_to_be_tested(framework):
    for cause, ops in OPS.items():
        for op in ops:
            fixes = propose(Diagnosis(Finding(cause, "", op=op, framework=framework)))
            assert fixes, (cause, op)
            assert not any(fix.verified or fix.patch or "_0" in fix.title or "{" in fix.title for fix in fixes)


@pytest.mark.parametrize(
    ("framework", "code"),
    [
        ("torch", "torch.log_softmax(logits, dim=-1)"),
        ("libtorch", "torch::log_softmax(logits, -1)"),
        ("tensorflow", "tf.nn.log_softmax(logits, axis=-1)"),
        ("keras", "keras.ops.log_softmax(logits, axis=-1)"),
        ("jax", "jax.nn.log_softmax(logits, axis=-1)"),
        ("numpy", "logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)"),
    ],
)
def test_log_of_a_softmax_is_spelled_in_the_users_framework(framework, code):
    finding = Finding("log-of-zero", "", op="log", framework=framework)
    assert f"`{code}`" in titles(finding, upstream=[Op("softmax", [], [], "forward")])[0]


def test_an_epsilon_is_sized_for_the_dtype():
    half = Elements([1], "float16", 1, [], [])
    assert "clamp_min(1e-4)" in titles(Finding("divide-by-zero", "", op="div", framework="torch", elements=half))[0]


@pytest.mark.parametrize(("bounds", "is_lost"), [([0.0, 1.0], False), ([1e-60, 1.0], True)])
def test_only_a_tiny_bound_is_said_to_be_lost_to_rounding(bounds, is_lost):
    clamp = Op("clamp", [Value((1,), "float32"), *bounds], [], "forward")
    (advice,) = titles(Finding("log-of-zero", "", op="log", framework="torch"), upstream=[clamp])
    assert ("lost to rounding" in advice) == is_lost


@pytest.mark.parametrize("cause", ["divergence", "overflow"])
def test_large_data_is_told_to_be_standardised(cause):
    arrays = {Value((3,), "float32", source=Source("data")): np.array([1000.0, 3000.0, np.nan])}
    advice = titles(Finding(cause, "", op="matmul", framework="torch"), arrays=arrays)[0]
    assert advice.startswith("Standardise the inputs") and "a mean of 2000 and a deviation of 1000" in advice


def test_divergence_gets_numbers_from_the_steps_before_the_growth():
    trend = Trend([0, 1, 2, 3, 4], [None] * 5, [2.0, 3.0, 2.5, 1e4, 1e9], [None] * 5, [0.5] * 5, onset=2)
    rate, clip = titles(Finding("divergence", "", step=4, framework="keras", trend=trend))
    assert "from 0.5 to 0.05" in rate
    assert "about 2.5" in clip and "`global_clipnorm=5.0`" in clip


def test_bad_input_names_the_samples_and_columns():
    data, array = Value((4, 3), "float32", source=Source("data")), np.zeros((4, 3))
    array[1, 2] = np.nan
    (advice,) = titles(Finding("bad-input", "", samples=[1], framework="jax"), born=data, arrays={data: array})
    assert advice.startswith("Clean column 2 in sample 1 of this batch")


@pytest.mark.parametrize(
    ("cause", "op", "library", "words"),
    [
        ("empty-reduction", "nll_loss", "transformers/loss/loss_utils.py", "raise `max_length`"),
        ("overflow", "conv", "diffusers/models/autoencoders/vae.py", "`force_upcast=True`"),
        ("overflow", "matmul", "transformers/models/t5/modeling_t5.py", "`bf16=True`"),
        ("out-of-domain", "log", "torch/distributions/normal.py", "`constraints.positive`"),
    ],
)
def test_a_birth_in_a_library_gets_that_librarys_setting(cause, op, library, words):
    half, place = Elements([1], "float16", 1, [], []), Location(f"/env/site-packages/{library}", 1)
    (advice,) = titles(Finding(cause, "", op=op, framework="torch", library=place, elements=half))
    assert words in advice
