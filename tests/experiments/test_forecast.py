"""Predictions for GPUs that are not here."""

import re

import pytest

from lmkiln.cli.main import main
from lmkiln.errors import LmkilnError
from lmkiln.experiments.forecast import predicted_range, prediction_notes
from lmkiln.experiments.node_forecast import middle, predicted_speeds
from lmkiln.hardware.gpus import FP32_UTILISATION, GPT2_FLOPS, GPUS, HALF_UTILISATION, Gpu
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.model.config import ModelConfig
from lmkiln.runner.workspaces import create_workspace
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.workload import workload_of


def gpt2(batch_tokens=2**19, sampled_softmax="none", **keys):
    keys = {"arch": "gpt2", "layers": 12, "heads": 12, "width": 768, "context": 1024} | keys
    train = TrainConfig(tokens=10**9, batch_tokens=batch_tokens, sampled_softmax=sampled_softmax)
    return workload_of(ModelConfig(**keys), train, 50_257)


def speeds(gpu, count=1, workload=None, **pins):
    ends = predicted_range(workload or gpt2(), HardwareConfig(**pins), GPUS[gpu], count)
    return [trial.tokens_per_second for trial in ends]


def notes(gpu, workload, **pins):
    plan = predicted_range(workload, HardwareConfig(**pins), GPUS[gpu], 1)[0].plan
    return " ".join(prediction_notes(workload, plan, GPUS[gpu]))


@pytest.mark.parametrize(
    ("gpu", "count", "precision", "published"),
    [
        ("h100", 8, "auto", 8 * 462e3),
        ("a100", 1, "auto", 148e3),
        ("4090", 1, "auto", 106e3),
        ("4090", 2, "auto", 220.7e3),
        ("t4", 2, "fp32", 7.4e3),
    ],
)
def test_published_runs_fall_within_the_range(gpu, count, precision, published):
    slow, fast = speeds(gpu, count, precision=precision)
    assert slow <= published <= fast < 1.6 * slow


def test_the_shared_constants_agree_with_the_model_and_the_gpus():
    assert gpt2().shape.flops_per_token == pytest.approx(GPT2_FLOPS, rel=1e-3)
    shares = [flops / gpu.tflops / 1e12 for gpu in GPUS.values() for flops in gpu.half_flops]
    assert (min(shares), max(shares)) == pytest.approx(HALF_UTILISATION, abs=0.02)
    assert all(gpu.fp32_flops[1] < gpu.half_flops[0] for gpu in GPUS.values())
    assert FP32_UTILISATION[0] * GPUS["t4"].fp32_tflops * 1e12 / GPT2_FLOPS == pytest.approx(
        3700, rel=0.01
    )


def test_pins_that_cost_speed_lower_both_ends():
    free = speeds("a100")
    for pins, least, most in (
        ({"precision": "fp32"}, 0.05, 0.1),
        ({"precision": "tf32"}, 0.45, 0.65),
        ({"recompute": True}, 0.79, 0.82),  # the head, 27% of the work, is not recomputed
        ({"compile": False}, 0.8, 0.85),
    ):
        for pinned, end in zip(speeds("a100", **pins), free, strict=True):
            assert least < pinned / end < most, pins


def test_several_gpus_pay_for_their_traffic_and_for_an_uneven_split():
    def scaling(gpu, count, workload):
        pairs = zip(speeds(gpu, count, workload), speeds(gpu, 1, workload), strict=True)
        return [many / one for many, one in pairs]

    short = gpt2(batch_tokens=2**15)
    assert scaling("4090", 4, short)[0] < 3 < 3.5 < scaling("a100", 4, short)[0] < 4
    assert scaling("a100", 3, gpt2(batch_tokens=4 * 1024))[1] == pytest.approx(2)  # 2, 1 and 1


def test_the_h100s_range_starts_at_the_measured_speed():
    assert speeds("h100", 1, gpt2(arch="lfm2", heads=6)) == pytest.approx([454e3, 502e3], rel=5e-3)


def test_a_sampled_softmax_saves_its_share_of_the_arithmetic():
    saved = 0.85 * 0.75 * 0.27  # of the steps, of the vocabulary, and the head's of the work
    sampled = speeds("a100", 1, gpt2(sampled_softmax="auto"))
    assert sampled == pytest.approx([x / (1 - saved) for x in speeds("a100")], rel=0.01)


def test_fp8_may_lose_or_gain():
    (slow, fast), bf16 = speeds("h100", precision="fp8"), speeds("h100")
    assert slow < bf16[0] < bf16[1] < fast < 1.15 * bf16[1]
    assert "estimated" in notes("h100", gpt2(), precision="fp8")


def test_notes_say_what_is_derived_and_what_is_unlike_the_published_runs():
    assert notes("h100", gpt2()) == "Speeds are from lmkiln's own 124M steps on the H100 SXM."
    assert notes("4090", gpt2()) == "Speeds are from published 124M runs on the RTX 4090."
    assert "scaled from runs on the RTX 4090" in notes("4070tisuper", gpt2())
    assert "in fp32" in notes("h100", gpt2(), precision="fp32")
    assert "much slower" in notes("h100", gpt2(layers=4, width=192))
    assert "times their arithmetic" in notes("h100", gpt2(layers=24, width=1536))
    assert "only 8,192 tokens a GPU" in notes("h100", gpt2(batch_tokens=8192))


def test_a_gpu_from_a_data_sheet_alone_gets_the_span_of_the_others():
    gpu = Gpu("L40S", 46_068, 89, 101_376, 362)
    slow, fast = predicted_range(gpt2(), HardwareConfig(), gpu, 1)
    between = middle((slow, fast))
    assert slow.tokens_per_second < between.tokens_per_second < fast.tokens_per_second
    assert fast.tokens_per_second / slow.tokens_per_second == pytest.approx(3.5)
    assert "other GPUs" in prediction_notes(gpt2(), between.plan, gpu)[0]


def test_a_recipe_pinned_to_the_cpu_is_not_given_a_gpus_speed():
    with pytest.raises(LmkilnError, match=r"hardware\.device is cpu"):
        speeds("h100", device="cpu")


def test_the_command_shows_time_cost_and_speed_as_ranges(tmp_path, monkeypatch, capsys):
    create_workspace(tmp_path / "w", "gpt2-124m")
    monkeypatch.chdir(tmp_path / "w")
    assert main(["plan", "--for", "rtx4090", "--price", "0.5"]) == 0
    output = capsys.readouterr().out
    assert "A prediction for 1 x RTX 4090" in output and "published 124M runs" in output
    assert re.search(r"training +21\.\d h to (29|30)\.\d h, at 94K to 133K tokens/s", output)
    assert re.search(r"time +23\.\d h to 32\.\d h, for the whole of `lmkiln run`", output)
    assert re.search(r"preparing data +2\.\d h", output) and "eval.tasks are not" in output
    assert re.search(r"epochs +1\.00", output)
    assert re.search(r"cost +11\.\d\d to 16\.\d\d at 0.5 an hour", output)
    assert main(["plan", "--for", "t4"]) == 0
    assert "scaled from runs on the A100" in capsys.readouterr().out
    assert main(["set", "model.layers=200"]) == 0
    assert main(["plan", "--for", "T4"]) == main(["plan", "--for", "h200"]) == 2
    errors = capsys.readouterr().err
    assert "does not fit" in errors and "Did you mean h100?" in errors


def test_the_command_shows_the_layout_and_why(tmp_path, monkeypatch, capsys):
    create_workspace(tmp_path / "w", "fineweb-1b")
    monkeypatch.chdir(tmp_path / "w")

    def said(*values):
        assert main(["set", *values]) == main(["plan", "--for", "rtx4090", "--cards", "4"]) == 0
        return capsys.readouterr().out

    assert "The layout is data parallel: the whole model fits" in said("model.layers=18")
    deep = said("model.layers=48", "model.kv_heads=2")
    assert re.search(r"The layout is .*pipeline stages.*: the whole model does not fit", deep)
    assert "left out: model.kv_heads (2) does not divide by 4" in deep


def test_more_nodes_are_faster_but_never_by_more_than_their_number():
    one, four = (predicted_speeds(gpt2(), HardwareConfig(), GPUS["a100"], 2, n) for n in (1, 4))
    for alone, together in zip(one, four, strict=True):
        assert together.plan.processes == 8
        assert 1 < together.tokens_per_second / alone.tokens_per_second < 4


def test_the_commands_count_the_nodes(tmp_path, monkeypatch, capsys):
    create_workspace(tmp_path / "w", "fineweb-1b")
    monkeypatch.chdir(tmp_path / "w")

    def said(nodes, *words, code=0):
        monkeypatch.setenv("NNODES", nodes)
        assert main([*words, "--for", "rtx4090"]) == code
        return "".join(capsys.readouterr())

    sized = (said(n, "size", "--time", "10h", "--dry-run") for n in "14")
    one, four = (int(re.search(r"model\.layers +(\d+)", text)[1]) for text in sized)
    assert one < four
    assert main(["set", "model.layers=48"]) == 0
    assert "does not fit" in said("1", "plan", code=2)
    output = said("4", "plan")
    assert "for 4 nodes of 1 x RTX 4090" in output and "pipeline stages" in output
    assert "NNODES is 'four'" in said("four", "plan", code=2)
