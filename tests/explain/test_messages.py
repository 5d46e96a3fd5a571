import pytest

from whynan import causes
from whynan.explain import stream
from whynan.explain.clues import CLUES
from whynan.explain.known import MESSAGES

SCALER = """
Traceback (most recent call last):
  File "C:\\My Runs\\train.py", line 88, in <module>
    main()
  File "C:\\My Runs\\engine.py", line 41, in fit
    scaler.step(optimizer)
  File "C:\\Python311\\Lib\\site-packages\\torch\\amp\\grad_scaler.py", line 449, in step
    assert len(state["found_inf_per_device"]) > 0, "No inf checks were recorded for this optimizer."
AssertionError: No inf checks were recorded for this optimizer.
""".lstrip()
BCE = "RuntimeError: all elements of input should be between 0 and 1"


def place(match):
    return match.location.file, match.location.line, match.location.source


def test_every_cause_that_a_message_names_has_a_page():
    named = {cause for message in MESSAGES for cause in message.causes}
    named |= {cause for message in MESSAGES for hint in message.hints for cause in hint.causes.split()}
    named |= {cause for clue in CLUES for cause in clue.factors}
    assert named <= set(causes.CAUSES)


def test_the_error_line_counts_and_not_the_source_line_that_raises_it(read):
    (match,) = read(SCALER).matches
    assert (match.kind, match.line, match.count, match.causes) == ("no-inf-checks", 8, 1, ["no-gradients"])
    assert place(match) == ("C:\\My Runs\\engine.py", 41, "scaler.step(optimizer)")
    assert match.command == 'whynan run "C:\\My Runs\\train.py"'


@pytest.mark.parametrize("prefix", ["[rank3]: ", "2024-05-01T10:00:00.123Z ", "\x1b[36m(Worker pid=7)\x1b[0m ", "> "])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n", "\n\n"])
def test_prefixes_and_line_ends_leave_the_place_alone(read, prefix, end):
    (match,) = read("".join(prefix + line + end for line in SCALER.splitlines()).encode()).matches
    assert place(match) == ("C:\\My Runs\\engine.py", 41, "scaler.step(optimizer)")


@pytest.mark.parametrize("padding", range(0, 500, 70))
def test_a_traceback_may_cross_blocks(read, monkeypatch, padding):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 512)
    (match,) = read("\n".join(["."] * (padding + 1)) + "\n" + SCALER).matches
    assert (match.line, match.location.line) == (padding + 9, 41)


def test_a_message_wrapped_by_the_terminal(read):
    (match,) = read("RuntimeError: probability tensor\ncontains either `inf`, `nan` or\nelement < 0").matches
    assert (match.kind, match.line) == ("multinomial", 1)


@pytest.mark.parametrize(
    ("traceback", "expected"),
    [
        (
            "Cell In[7], line 3\n      2 for x in data:\n----> 3     loss = bce(x)\n"
            "File ~/env/lib/python3.11/site-packages/torch/nn/functional.py:3127, in bce(input)\n-> 3127 return f()\n",
            ("Cell In[7]", 3, "loss = bce(x)"),
        ),
        (
            "<ipython-input-4-ab12> in train(x)\n     11 y = 1\n---> 12 loss = bce(x)\n\n"
            "/usr/local/lib/python3.7/dist-packages/torch/nn/functional.py in bce(input)\n-> 2915 return f()\n",
            ("<ipython-input-4-ab12>", 12, "loss = bce(x)"),
        ),
        (
            "│ /srv/a/fit.py:9 in main │\n│    8 │ y = 1 │\n│ ❱  9 │ loss = bce(x)   │\n",
            ("/srv/a/fit.py", 9, "loss = bce(x)"),
        ),
        ("tests/test_fit.py:5: in test_fit\n    loss = bce(x)\n", ("tests/test_fit.py", 5, "loss = bce(x)")),
    ],
)
def test_other_styles_of_traceback(read, traceback, expected):
    assert place(read((traceback + BCE).encode()).matches[0]) == expected


def test_interleaved_ranks_keep_their_own_tracebacks(read):
    (match,) = read(f"""
        [rank1]: Traceback (most recent call last):
        [rank1]:   File "train.py", line 20, in <module>
        [rank0]:   File "other.py", line 7, in wait
        [rank1]:     loss = bce(x)
        [rank1]: {BCE}
    """).matches
    assert place(match) == ("train.py", 20, "loss = bce(x)")
    assert match.command == "whynan run -- torchrun --nproc-per-node N train.py"


def test_anomaly_mode_points_at_the_forward_call(read):
    (match,) = read("""
        UserWarning: Error detected in DivBackward0. Traceback of forward call that caused the error:
          File "train.py", line 30, in <module>
            loss = model(x)
          File "model.py", line 12, in forward
            return x / norm
        Traceback (most recent call last):
          File "train.py", line 31, in <module>
            loss.backward()
        RuntimeError: Function 'DivBackward0' returned nan values in its 1th output.
    """).matches
    assert (place(match), match.causes[0]) == (("model.py", 12, "return x / norm"), "divide-by-zero")


def test_an_unrelated_traceback_is_not_blamed(read):
    log = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nKeyError: 1\n' + "fine\n" * 30
    assert read(log + BCE).matches[0].location is None


@pytest.mark.parametrize(
    "line",
    [
        'what():  !std::isnan(loss.item<float>()) INTERNAL ASSERT FAILED at "/src/mnist.cpp":66, please report a bug',
        "!std::isnan(loss.template item<float>()) ASSERT FAILED at /src/mnist.cpp:66, please report a bug to PyTorch.",
        "mnist: /src/mnist.cpp:66: int main(): Assertion `!std::isnan(loss)' failed.",
    ],
)
def test_a_users_assert_in_cpp(read, line):
    (match,) = read(line).matches
    assert (match.kind, place(match)) == ("libtorch-assert", ("/src/mnist.cpp", 66, None))
    assert match.command.startswith("whynan run -- ")


def test_a_file_name_cannot_add_to_the_command(read):
    (match,) = read(f'  File "a; touch $(b).py", line 1, in <module>\n{BCE}'.encode()).matches
    assert match.command == "whynan run 'a; touch $(b).py'"


def test_repeats_are_one_match(read):
    line = "Loss.cu:92: operator(): block: [0,0,0], thread: [3,0,0] Assertion `input_val >= zero && x` failed.\n"
    (match,) = read(line * 64).matches
    assert (match.kind, match.line, match.count) == ("bce-range", 1, 64)


def test_growth_in_the_loss_reorders_a_messages_causes(read):
    (match,) = read("loss 2\nloss 50\nloss 9e4\nInvalidArgumentError: Nan in summary histogram for: w").matches
    assert match.causes[:2] == ["divergence", "log-of-zero"]


def skips(*scales):
    return "".join(
        f"[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 9, reducing to {s}\n" for s in scales
    )


def test_a_loss_scaler_that_calibrates_is_healthy_and_one_that_collapses_is_not(read):
    assert read(skips(32768, 16384.0, 1024) + "loss: 2.0\n").matches == []
    (match,) = read(skips(4, 2, 1, 1) + "loss: 2.0\n").matches
    assert (match.kind, match.line) == ("loss-scale-minimum", 3)


def test_a_warning_counts_only_if_the_loss_did_not_outlive_it(read):
    healthy = "fit.py:4: RuntimeWarning: overflow encountered in exp\nloss 0.6\nloss 0.5\nloss 0.4\n"
    assert read(healthy).matches == []
    warning, loss = read(healthy + "fit.py:9: RuntimeWarning: invalid value encountered in sqrt\nloss nan\n").matches
    assert (warning.kind, place(warning)) == ("numpy-invalid", ("fit.py", 9, None))
    assert warning.causes[0] == loss.causes[0] == "out-of-domain"


@pytest.mark.parametrize(
    "log",
    [
        "Loss is nan, stopping training",
        "Epoch 0 NaN loss detected, skipping the batch",
        "WARNING: non-finite loss, ending training",
        "grad_norm was NaN!",
        "FloatingPointError: Predicted boxes contain Inf/NaN.",
        '  File "a.py", line 1, in f\n    raise ValueError("Loss is NaN")\nValueError: Loss is NaN',
    ],
)
def test_a_programs_own_words_are_one_match(read, log):
    (match,) = read(log.encode()).matches
    assert (match.kind, match.line) == ("own-check", log.count("\n") + 1)


def test_a_loss_that_is_printed_as_a_sentence_is_still_a_curve(read):
    (match,) = read("the loss is 2.0\nthe loss is 800.0\nthe loss is nan\n").matches
    assert match.kind == "loss-grew"


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("It prints tensor(nan, device='cuda:0', grad_fn=<DivBackward0>) after a while.", "printed-number"),
        ("UserWarning: Error detected in DivBackward0. No forward pass information available.", "anomaly-mode"),
    ],
)
def test_the_name_of_a_backward_function_gives_the_cause(read, log, kind):
    (match,) = read(log).matches
    assert (match.kind, match.causes[0]) == (kind, "divide-by-zero")


def test_a_printed_number_gives_way_to_its_curve(read):
    (match,) = read("loss tensor(2.5)\nloss tensor(2.4)\nloss tensor(nan, grad_fn=<DivBackward0>)").matches
    assert match.kind != "printed-number"
