"""What MLflow records about a run's inputs: its parameters, its datasets and the lineage of its models."""

from raysfda.config.options import as_list
from raysfda.config.recipe import Params
from raysfda.config.recipe_files import SEARCH_PREFIX
from raysfda.data.domains import parse_domain
from raysfda.data.listing import escape_surrogates
from raysfda.naming import compute_digest
from raysfda.pipeline.domain import Domain
from raysfda.pipeline.plan import Plan
from raysfda.pipeline.roles import Target
from raysfda.runs.directory import SOURCE_MODEL
from raysfda.runs.fingerprint import CLASSES_KEY, DATA_PREFIX, get_stored_settings
from raysfda.tracking.tracker import DatasetUse

_SOURCE_TRAINING_PREFIXES = ("source.", "model.pretrained")


def _select_keys(params: Params, prefixes: tuple[str, ...]) -> Params:
    return {key: value for key, value in params.items() if key.startswith(prefixes)}


def _omit_keys(params: Params, prefixes: tuple[str, ...]) -> Params:
    return {key: value for key, value in params.items() if not key.startswith(prefixes)}


def _describe_given_model(plan: Plan, params: Params) -> Params:
    """With `--source-model`, replace the recipe's settings for training a source model with that model's."""
    if not plan.source_model:
        return params
    spec = plan.source_model.spec
    height, width = spec.input_size
    return _omit_keys(params, _SOURCE_TRAINING_PREFIXES) | {
        "model.backbone": spec.backbone,
        "model.image_size": height if height == width else f"{height}x{width}",
        "source_model": escape_surrogates(str(plan.source_model_uri)),
    }


def get_parent_params(plan: Plan) -> Params:
    """Return the fixed settings, and the distribution of each searched key in place of its default."""
    identity = _omit_keys(plan.manifest.identity, (DATA_PREFIX, CLASSES_KEY))
    params = {key: value for key, value in identity.items() if SEARCH_PREFIX + key not in identity}
    targets = ", ".join(sorted(target.name for target in plan.data.targets))
    return _describe_given_model(plan, params) | {"targets": targets}


def get_teacher_params(plan: Plan, trial_params: Params, is_baseline: bool) -> Params:
    """Return every setting of a trial, searched or not."""
    params = _omit_keys(get_stored_settings(plan.recipe, trial_params), ("distill.",))
    if is_baseline:
        params = _select_keys(params, ("model.backbone", "model.image_size", "source."))
    return _describe_given_model(plan, params) | trial_params


def get_student_params(plan: Plan, trial_params: Params) -> Params:
    settings = get_stored_settings(plan.recipe, trial_params)
    params = _describe_given_model(plan, _select_keys(settings, ("distill.", "model.", "seed", "precision")))
    params["model.backbone"] = settings["distill.backbone"] or params["model.backbone"]
    return params | trial_params


def _describe_domain(plan: Plan, domain: Domain, role: str) -> DatasetUse:
    arguments = map(parse_domain, as_list(getattr(plan.options, role)))
    is_pooled = role == "target" and bool(plan.options.pool)
    uri = ", ".join(str(location) for name, location in arguments if is_pooled or name == domain.name)
    index = domain.hash_index
    return DatasetUse(escape_surrogates(domain.name), role, index.digest, uri, len(index.hashes))


def describe_targets(plan: Plan, targets: list[Target]) -> list[DatasetUse]:
    return [
        _describe_domain(plan, domain, role)
        for target in targets
        for role, domain in {"target": target.train, **target.eval_domains}.items()
    ]


def describe_domains(plan: Plan, domains: list[Domain], role: str) -> list[DatasetUse]:
    return [_describe_domain(plan, domain, role) for domain in domains]


def get_lineage_tags(plan: Plan, targets: list[Target]) -> dict[str, str]:
    """Return the tags of a model that was adapted to `targets`. With one, `data_digest` is its dataset's digest."""
    digests = sorted(target.train.hash_index.digest for target in targets)
    parent_model = plan.source_model_uri or str(plan.run_directory.get_model_directory(SOURCE_MODEL))
    return {
        "parent_model": escape_surrogates(parent_model),
        "data_digest": digests[0] if len(digests) == 1 else compute_digest(digests)[:16],
        "run": escape_surrogates(str(plan.run_directory.root)),
    }
