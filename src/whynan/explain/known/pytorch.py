"""PyTorch and libtorch."""

from whynan.explain.known.message import CLIPPING, LOWER_RATE, NAN_TO_NUM, Hint, Message

MESSAGES = (
    Message(
        "no-inf-checks",
        "No inf checks were recorded for this optimizer",
        "PyTorch",
        (("recorded checks", r"no inf checks were recorded"),),
        "Despite its wording, no value was infinite. GradScaler looked for gradients to check, and none of this "
        "optimizer's parameters had one. With 'prior to update', it means that scaler.step was not called.",
        "scaler.step is only where it was noticed. The mistake is in how the optimizer was built, or in what ran "
        "between the forward pass and this call.",
        {
            "no-gradients": "in order: the optimizer holds other parameters than the model that ran (a copy, a "
            "replaced layer, an adapter added later); they are all frozen; backward() was not called; zero_grad() "
            "came between backward() and step(); the loss was detached or made under no_grad()"
        },
        (
            "Turning off mixed precision or the scaler: the error goes, and the optimizer silently updates nothing.",
            "Setting requires_grad on the loss: backward() then runs, and still reaches no parameter.",
            "Changing the learning rate or the loss scale: no number is at fault.",
        ),
        """
        import torch

        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model(torch.ones(4)).sum()).backward()
        optimizer.zero_grad()
        scaler.step(optimizer)
        """,
    ),
    Message(
        "unscale-float16",
        "Attempting to unscale FP16 gradients",
        "PyTorch",
        (("unscale", r"attempting to unscale fp16 gradients"),),
        "No value is NaN yet. The weights that are being trained are themselves float16, and mixed precision needs "
        "them in float32. Load the model in float32 and leave the casts to autocast. With an adapter such as LoRA, "
        "only the trainable weights need to be float32.",
        "The scaler only noticed. Look for half(), or for torch.float16 where the model is loaded.",
        {"optimizer-epsilon": "this is what the scaler prevents: in float16, Adam's epsilon rounds to 0"},
        (
            "Turning off fp16 or the scaler, or passing allow_fp16=True, while the weights stay float16: the error "
            "goes, and the first Adam update can make the weights NaN.",
        ),
        """
        import torch

        weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.SGD([weight], lr=0.1))
        """,
    ),
    Message(
        "scalar-to-integer",
        "value cannot be converted to type int without overflow",
        "PyTorch",
        (("conver converted overflow", r"value cannot be converted to type u?int"),),
        "A number did not fit an integer type. A NaN or an infinity gives this message too, and is the usual "
        "reason where a size, an index or a count was computed from a model's output.",
        "The conversion is only the first operation that cannot pass a NaN on.",
        {
            "divergence": "",
            "bad-input": "",
            "divide-by-zero": "",
            "inf-arithmetic": "no NaN at all: an integer tensor was filled or masked with -inf",
            "overflow": "no NaN at all: the number is finite, and too large for the type",
        },
        ("A wider integer type, if the value is NaN.", NAN_TO_NUM),
        """
        import torch

        torch.full((2,), float("nan"), dtype=torch.int32)
        """,
    ),
    Message(
        "scalar-to-float16",
        "value cannot be converted to type c10::Half without overflow",
        "PyTorch",
        (("conver converted overflow", r"value cannot be converted to type (?:(?:at|c10)::half|float)"),),
        "No value is NaN. A constant, usually the -1e9 of an attention mask, does not fit the tensor's type. "
        "float16 ends at 65504. Use torch.finfo(x.dtype).min.",
        "The line named is the one to change.",
        {"overflow": "a constant that was chosen for a wider type"},
        ("-inf in its place, if a row can be masked entirely: the softmax of that row is NaN.",),
        """
        import torch

        torch.zeros(2, dtype=torch.float16).masked_fill(torch.tensor([True, False]), -1e9)
        """,
    ),
    Message(
        "collective-nan",
        "checkForNaN: Assertion `!isnan(...)` failed",
        "PyTorch",
        (("nan checkfornan", r"checkfornan[^\n]{0,100}assertion `!isnan"),),
        "TORCH_NCCL_NAN_CHECK found a NaN in a tensor that this rank was about to send, usually a gradient.",
        "The rank that fails first is where the value was born. NCCL is innocent.",
        {
            "overflow": "under a GradScaler an occasional overflow is normal, and this check must stay off",
            "bad-input": "",
            "singular-gradient": "",
            "divergence": "",
            "backend-fault": "if it is the same device each time, whatever the data",
        },
        ("Turning the check off without a scaler: the NaN then reaches every rank.",),
        """
        print("NanCheck.cu:217: checkForNaN: block: [0,0,0], thread: [0,0,0] Assertion `!isnan(data[i])` failed.")
        """,
        imitated=True,
    ),
    Message(
        "anomaly-mode",
        "Function '...Backward' returned nan values in its output",
        "PyTorch",
        (("nan returned", r"returned nan values in its"), ("detected backward", r"error detected in \w+backward")),
        "Anomaly detection found a NaN in a gradient. It checks the backward pass only, and ignores infinities.",
        "The function named is the first whose gradient held a NaN. If the forward pass was already NaN, that is "
        "one of the last operations of the loss, far from the birth. If the loss was finite, it is a good lead.",
        {
            "singular-gradient": "",
            "log-of-zero": "",
            "bad-input": "",
            "masked-branch": "",
            "overflow": "under a GradScaler, early float16 overflows are normal and still raise this",
            "divergence": "",
        },
        (CLIPPING, "Rewriting the loss function that it names, when that function's input was already NaN."),
        """
        import torch

        x = torch.zeros(3, requires_grad=True)
        with torch.autograd.set_detect_anomaly(True):
            (x * x).sum().sqrt().backward()
        """,
        hints=(
            Hint(
                r"(mseloss|softmax|entropy|nllloss|l1loss|addmm|convolution|(batch|layer)norm)\w*backward",
                "bad-input divergence overflow",
                firm=False,
            ),
            Hint(r"(sqrt|pow|norm|acos|asin|atan2|std|eigh?|svd)\w*backward", "singular-gradient out-of-domain"),
            Hint(r"divbackward", "divide-by-zero masked-branch"),
            Hint(r"log\w{0,2}backward", "log-of-zero masked-branch"),
            Hint(r"expbackward", "overflow masked-branch"),
            Hint(r"ctcloss", "inf-arithmetic"),
        ),
    ),
    Message(
        "bce-range",
        "all elements of input should be between 0 and 1",
        "PyTorch",
        (
            ("elements between", r"all elements of (?:input|target) should be between 0 and 1"),
            ("assert _val", r"(?:input|target)_val >= (?:zero|0)"),
        ),
        "binary_cross_entropy got a value outside [0, 1]. A sigmoid cannot give one, but a NaN fails the same test. "
        "On CUDA it reads 'Assertion input_val >= zero && input_val <= one failed', then 'device-side assert'.",
        "The loss is only the first operation that checks its input. On CUDA, the traceback may name a later line.",
        {
            "bad-input": "a NaN in the batch passes through the model and its sigmoid",
            "divergence": "",
            "singular-gradient": "a NaN gradient in the step before made the weights NaN",
            "divide-by-zero": "",
            "out-of-domain": "no NaN at all: logits were passed without a sigmoid, or labels are not in [0, 1]",
        },
        (
            "Clamping to [0, 1]: clamp keeps a NaN.",
            "BCEWithLogitsLoss, if the input is NaN: it has no such check, so the loss is silently NaN instead.",
        ),
        """
        import torch

        features = torch.tensor([0.5, float("nan")])
        torch.nn.functional.binary_cross_entropy(features.sigmoid(), torch.ones(2))
        """,
        hints=(Hint(r"of target|target_val", "bad-input out-of-domain"),),
    ),
    Message(
        "clip-norm",
        "The total norm of order 2.0 for gradients from `parameters` is non-finite",
        "PyTorch",
        (
            ("finite clipped", r"the total norm of order [\w.]+ for gradients"),
            ("finite clip_grad", r"non-finite norm encountered in"),
        ),
        "clip_grad_norm_ found a NaN or an infinity among the gradients, or their norm overflowed.",
        "Clipping only adds the gradients up. The value was born in this step's forward or backward pass.",
        {
            "overflow": "under a GradScaler an occasional overflow is normal, and error_if_nonfinite must stay off",
            "singular-gradient": "",
            "masked-branch": "",
            "bad-input": "",
            "divergence": "",
        },
        ("error_if_nonfinite=False without a scaler: every gradient is then multiplied by NaN.", "A smaller max_norm."),
        """
        import torch

        x = torch.zeros(3, requires_grad=True)
        x.sqrt().sum().backward()
        torch.nn.utils.clip_grad_norm_([x], 1.0, error_if_nonfinite=True)
        """,
    ),
    Message(
        "libtorch-assert",
        "!std::isnan(...) INTERNAL ASSERT FAILED ..., please report a bug to PyTorch",
        "libtorch",
        (
            ("nan assert", r"isnan[^\n]{0,200}\sassert failed"),
            ("finite assert", r"isfinite[^\n]{0,200}\sassert failed"),
            ("assert isinf", r"isinf[^\n]{0,200}\sassert failed"),
            ("nan std::isnan", r"std::isnan[^\n]{0,200}(?:' failed|\sto be true, but)"),
        ),
        "This is no bug in PyTorch, unless the file named is one of PyTorch's. AT_ASSERT and TORCH_INTERNAL_ASSERT "
        "add those words to any failed check, and this check says that a value, usually the loss, is NaN.",
        "The line named is the check. The NaN was born before it, in this step or in the last update.",
        {
            "log-of-zero": "log(softmax(x)) in place of log_softmax(x)",
            "divergence": "",
            "bad-input": "also from_blob over memory that was freed or has another type",
            "divide-by-zero": "",
            "uninitialized": "",
        },
        ("Removing the assert: training goes on with NaN weights.", "Reporting it to PyTorch, or reinstalling it."),
        """
        #include <c10/util/Exception.h>
        #include <cmath>

        int main() {
          float loss = 0 * std::log(0.0f);
          TORCH_INTERNAL_ASSERT(!std::isnan(loss));
        }
        """,
    ),
    Message(
        "degrees-of-freedom",
        "degrees of freedom is <= 0, or Mean of empty slice",
        "PyTorch, NumPy",
        (("freedom", r"degrees of freedom (?:is )?<= 0"), ("empty slice", r"mean of empty slice")),
        "A variance was taken of one value or none, or a mean of none. The result is NaN.",
        "The line named is the birth. It matters only if the result reaches the loss or the weights.",
        {"empty-reduction": "a last batch of one, a mask that selects nothing, or an empty cluster"},
        ("An epsilon added to the result: NaN plus epsilon is NaN.", LOWER_RATE),
        """
        import torch

        torch.ones(1).std()
        """,
        mild=True,
    ),
)
