"""Write the run's report as one HTML file."""

from typing import Self

from lmkiln.data.config import DataConfig, TokenizerConfig
from lmkiln.evaluation.config import EvalConfig
from lmkiln.inference.config import SampleConfig
from lmkiln.interop.export.config import ExportConfig
from lmkiln.model.config import ModelConfig
from lmkiln.recipe.params import Params
from lmkiln.recipe.recipe import Recipe, StageSettings
from lmkiln.recipe.sharing import shareable
from lmkiln.recipe.sources import Files, Hashes
from lmkiln.training.config import TrainSettings
from lmkiln.training.post_config import ChatConfig, DpoConfig, GrpoConfig
from lmkiln.workspace import paths
from lmkiln.workspace.lockfile import present_run_name


class Settings(StageSettings):
    """The whole recipe, as others may see it."""

    data: DataConfig
    tokenizer: TokenizerConfig
    model: ModelConfig
    train: TrainSettings
    eval: EvalConfig
    sample: SampleConfig
    export: ExportConfig
    chat: ChatConfig | None = None
    dpo: DpoConfig | None = None
    grpo: GrpoConfig | None = None
    files: Hashes | None = None

    @classmethod
    def of(cls, params: Params, files: Files) -> Self:
        params, needs = shareable(params, files)
        return cls(
            data=params.data.resolved(),
            tokenizer=params.tokenizer.resolved(),
            model=params.train.model_for(params.model),
            train=params.train.resolved(params.model),
            eval=params.eval,
            sample=params.sample,
            export=params.export,
            files=needs or None,
        ).model_copy(update=params.post_training)


def run(recipe: Recipe) -> None:
    from lmkiln.report.reproducing import with_code
    from lmkiln.report.writing import write_report

    shown, name = with_code(recipe.settings, recipe.plugins().values()), present_run_name()
    results = paths.MODEL, paths.TRAIN, paths.EVAL_METRICS, paths.SAMPLES
    write_report(shown, *results, paths.REPORT, paths.DESCRIPTION, paths.CHAT, name)
