"""The settings of `larm eval`: what a run's folder supplies, and what each benchmark is given."""

from pathlib import Path
from typing import Any

from larm.common import config_loading
from larm.common.config import AgentConfig, Config, DataConfig, RepairConfig
from larm.common.config_loading import Settings, find_config, flatten, layered_config, read_yaml
from larm.common.errors import UserError
from larm.data.benchmark_sources import benchmark_data, folder_names
from larm.runtime.run_folder import BENCHMARKS, EVAL, RunFolder, is_run, is_running, stored_config

_INHERITED = {"imports", "data", "sampling", "sandbox", "repair", "agent", "eval"}


def evaluation_config(settings: Settings, recipe: object = None) -> Config:
    """A run is scored on its own data, unless other data is named, and into its own folder."""
    named, overrides = config_loading.parse_settings(settings, recipe)
    files = [name for name in named if not is_run(name)]
    for name in filter(is_run, named):
        if (model := overrides.setdefault("model", name)) != name:
            raise UserError(f"Both the run {name} and {model} are named to be scored. Name one.")
    given = layered_config(files, overrides)
    limit = given.sampling.max_new_tokens
    # In a recipe that names data, the limit was chosen for that data.
    is_typed = "sampling.max_new_tokens" in overrides
    if limit and not is_typed and _replaces_recipes_data(files, given):
        limit = overrides["sampling.max_new_tokens"] = None
    if limit and (is_typed or not (_names_data(given) or given.eval.max_new_tokens)):
        overrides.setdefault("eval.max_new_tokens", limit)
    if not is_run(given.model):
        return layered_config(files, overrides)
    run = Path(given.model).expanduser().resolve()
    config = layered_config(files, overrides | {"model": str(run)}, _inherited(run, given))
    if {*config.sampling.url} & {*stored_config(run).sampling.url} and is_running(run):
        raise UserError(
            f"{run} is still training on the servers in its sampling.url, and scoring there would "
            "replace their weights. Set sampling.engine=builtin, or another sampling.url."
        )
    return config


def results_folder(config: Config) -> Path:
    """Returns the folder that an evaluation with these settings writes to."""
    folder = RunFolder(config, "eval").path
    is_unused = is_runs_own_folder(config) and not scores_own_data(config)
    return folder.with_name(BENCHMARKS) if is_unused else folder


def scores_own_data(config: Config) -> bool:
    """Naming benchmarks and no data asks for the benchmarks alone."""
    return _names_data(config) or not config.eval.benchmarks


def benchmark_configs(config: Config) -> dict[str, Config]:
    """Each benchmark is an evaluation of its own, with its own settings and its own folder."""
    if scores_own_data(config):  # Then the data and the turns were chosen for that.
        shared, repair, agent = DataConfig(verify=config.data.verify), RepairConfig(), AgentConfig()
    else:
        shared, repair, agent = config.data, config.repair, config.agent
    folder = RunFolder(config, "eval").path
    home = (folder.parent if is_runs_own_folder(config) else folder) / BENCHMARKS
    settings = {
        "repair": repair,
        "agent": agent,
        "sampling": config.sampling.model_copy(update={"max_new_tokens": None}),
        "eval": config.eval.model_copy(update={"split": "test", "benchmarks": []}),
    }
    return {
        name: config.model_copy(update=settings | {"data": data, "output_dir": str(home / name)})
        for name, data in benchmark_data(config.eval.benchmarks, shared).items()
    }


def is_runs_own_folder(config: Config) -> bool:
    """Whether the results go to the `eval/` or `eval-SPLIT/` of the run that is being scored."""
    run = Path(config.model)
    return config.output_dir in (str(run / EVAL), str(run / f"{EVAL}-{config.eval.split}"))


def _inherited(run: Path, given: Config) -> dict[str, Any]:
    stored = stored_config(run)
    defaults = stored.model_dump(include=_INHERITED)
    if not given.sampling.uses_server and "engine" in given.sampling.model_fields_set:
        del defaults["sampling"]["url"]
    usual_split, folder = stored.eval.split, run / EVAL
    is_other_data = _names_data(given) and not _is_same_data(given.data, stored.data)
    if is_other_data or (given.eval.benchmarks and not _names_data(given)):
        # These were chosen for the run's own tasks.
        del defaults["data"], defaults["repair"], defaults["sampling"]["max_new_tokens"]
        del defaults["eval"]["split"], defaults["eval"]["limit"], defaults["eval"]["benchmarks"]
        usual_split = "test"
    if given.eval.benchmarks and not _names_data(given):  # An agent stays one on other data.
        del defaults["agent"]
    if is_other_data:
        source = given.data.source or given.data.name
        names = folder_names(source if isinstance(source, list) else [source])
        folder = run / BENCHMARKS / "-".join(names)
    if "split" in given.eval.model_fields_set and given.eval.split != usual_split:
        folder = folder.with_name(f"{folder.name}-{given.eval.split}")
    return defaults | {"output_dir": str(folder)}


def _names_data(config: Config) -> bool:
    return bool({"name", "source"} & config.data.model_fields_set)


def _replaces_recipes_data(files: list[str], given: Config) -> bool:
    recipe = dict(flatten(read_yaml(find_config(files[0])))) if files else {}
    return recipe.get("data.name", given.data.name) != given.data.name


def _is_same_data(given: DataConfig, stored: DataConfig) -> bool:
    if given.source:
        return _places(given) == _places(stored)
    is_local = any(place.exists() for place in _places(stored))
    return given.name == stored.name and not is_local


def _places(data: DataConfig) -> list[Path]:
    sources = [data.source] if isinstance(data.source, str) else data.source or []
    return [Path(source).expanduser().resolve() for source in sources]
