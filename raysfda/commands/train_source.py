"""`raysfda train-source`: the part of a run that the owner of the source images does."""

from raysfda.config.options import Options, as_list
from raysfda.config.recipe import load_recipe
from raysfda.config.schema import flatten_keys
from raysfda.data.cache import release_entries_on_exit
from raysfda.data.classes import get_source_classes
from raysfda.data.domains import read_domain
from raysfda.errors import InputError
from raysfda.execution.runner import open_runner
from raysfda.models.directory import MANIFEST_FILE, WEIGHTS_FILE, check_directory_empty
from raysfda.pipeline.domain import Domain
from raysfda.pipeline.source import SourceTask, get_source_settings, load_source_inputs, train_source_model
from raysfda.runs.directory import SOURCE_MODEL, RunDirectory, make_run_id
from raysfda.runs.fingerprint import CLASSES_KEY, restore_stored_settings
from raysfda.runs.manifest import RunManifest
from raysfda.storage import StoragePath, resolve_output_path


@release_entries_on_exit()
def train_source(recipe_name: str, options: Options) -> StoragePath:
    if not options.source or not options.out:
        raise InputError("train-source needs --source and --out.")
    preset_names = as_list(options.preset)
    recipe = load_recipe(recipe_name, options.overrides, preset_names, search=False)
    listings = [read_domain(source, options.data_root) for source in as_list(options.source)]
    classes = get_source_classes(listings)
    domains = [Domain.read(listing, classes) for listing in listings]

    output_directory = resolve_output_path(options.out)
    # It is deleted at the end, so that the output directory holds only the model.
    run_directory = RunDirectory(output_directory / ".training")
    if stored_manifest := run_directory.find_started_run():
        recipe = restore_stored_settings(recipe, stored_manifest, preset_names)
    else:
        check_directory_empty(output_directory)
    config = recipe.make_config()
    data_fingerprint = {CLASSES_KEY: classes, "sources": [domain.compute_fingerprint() for domain in domains]}
    identity = flatten_keys(get_source_settings(config)) | data_fingerprint

    trained_model = run_directory.get_model_directory(SOURCE_MODEL)
    task = SourceTask(config, domains, classes, run_directory.work_directory, trained_model)
    inputs = load_source_inputs(task)
    with run_directory.lock_and_validate(RunManifest(id=make_run_id(), identity=identity, presets=preset_names)):
        if inputs:
            with open_runner(config.resources, run_directory.manifest_path) as runner:
                train_source_model(task, inputs, runner, on_epoch=lambda *_: None)
        for name in (WEIGHTS_FILE, MANIFEST_FILE):
            (output_directory / name).write((trained_model / name).read())
    run_directory.root.delete_directory()
    return output_directory
