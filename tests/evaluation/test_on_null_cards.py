"""Evaluation on CUDA runs to its end. The null card computes nothing, so no score is checked."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import null_card

ON_TWO_GPUS = """
import numpy as np

from lmkiln.data.shards.format import TokenStream
from lmkiln.evaluation import scoring
from lmkiln.evaluation.likelihood import Requests
from lmkiln.evaluation.scoring import score_parts
from lmkiln.evaluation.validation import ValidationText
from tests.helpers import random_model

scoring.STARTING_SECONDS = 0
text = ValidationText(TokenStream([np.arange(2000) % 300], text_bytes=1))
task = Requests("task", [([1, 2, 3], [[4], [5, 6]])] * 5)
_, scores = score_parts(random_model("speedrun"), [text, task])
print("Scored", sum(len(score.log_probabilities) for request in scores for score in request))
"""


@pytest.mark.slow
@pytest.mark.skipif(not null_card.AVAILABLE, reason=null_card.NEEDS)
def test_two_t4s_share_an_evaluation_in_fp16(tmp_path):
    null_card.build(tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", ON_TWO_GPUS],
        cwd=Path(__file__).parents[2],
        env=null_card.environment(tmp_path, "t4", 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Evaluating on 2 x cuda, in fp16." in done.stdout and "warning" not in done.stdout
    assert "Scored 15" in done.stdout
