"""The domains of a run, by role."""

from collections.abc import Sequence
from dataclasses import dataclass

from raysfda.config.options import Options, as_list
from raysfda.data.classes import get_source_classes
from raysfda.data.domains import check_unique_names, read_domain
from raysfda.data.listing import Listing
from raysfda.errors import InputError, format_names
from raysfda.naming import compute_digest
from raysfda.pipeline.domain import Domain
from raysfda.runs.fingerprint import CLASSES_KEY, DATA_PREFIX, Fingerprint

# Also the names of the evaluation stores, and so the prefixes of their stored predictions.
VALIDATION_ROLE = "validation"
TEST_ROLE = "test"
_ROLES = ("source", "target", "unseen", VALIDATION_ROLE, TEST_ROLE)


@dataclass(frozen=True)
class Target:
    train: Domain
    validation: Domain | None
    test: Domain | None

    @property
    def name(self) -> str:
        return self.train.name

    @property
    def eval_domains(self) -> dict[str, Domain]:
        domains = {VALIDATION_ROLE: self.validation, TEST_ROLE: self.test}
        return {role: domain for role, domain in domains.items() if domain}

    @property
    def accuracy_domain(self) -> Domain:
        """The images that the target's accuracy refers to."""
        return self.test or self.train

    @property
    def accuracy_prefix(self) -> str:
        """The prefix of the stored predictions on `accuracy_domain`."""
        return f"{TEST_ROLE}/" if self.test else ""


@dataclass(frozen=True)
class RunData:
    classes: list[str]
    sources: list[Domain]
    targets: list[Target]
    unseen: list[Domain]
    fingerprint: Fingerprint
    excluded_image_counts: dict[str, int]


def read_listings(options: Options) -> dict[str, list[Listing]]:
    listings = {
        role: [read_domain(domain, options.data_root) for domain in as_list(getattr(options, role))] for role in _ROLES
    }
    check_unique_names([listing.name for listing in listings["target"] + listings["unseen"]])
    return listings


def read_run_data(listings: dict[str, list[Listing]], model_classes: list[str] | None) -> RunData:
    """Hash the files and match the labels of every role.

    Args:
        listings: The result of `read_listings`.
        model_classes: The classes of `--source-model`. If None, they come from the source domains.
    """
    classes = model_classes or get_source_classes(listings["source"])
    domains = {role: [Domain.read(listing, classes) for listing in listings[role]] for role in _ROLES}
    target_names = [domain.name for domain in domains["target"]]
    validation = _match_to_targets(VALIDATION_ROLE, domains[VALIDATION_ROLE], target_names)
    test = _match_to_targets(TEST_ROLE, domains[TEST_ROLE], target_names)
    targets = [Target(domain, validation.get(domain.name), test.get(domain.name)) for domain in domains["target"]]
    fingerprint: Fingerprint = {
        f"{DATA_PREFIX}{role} {domain.name}": domain.compute_fingerprint()
        for role in ("target", VALIDATION_ROLE, TEST_ROLE)
        for domain in domains[role]
    }
    fingerprint[f"{DATA_PREFIX}source"] = [domain.compute_fingerprint() for domain in domains["source"]]
    fingerprint[CLASSES_KEY] = compute_digest(classes)

    excluded_counts: dict[str, int] = {}
    for target in targets:
        if target.test and target.validation:
            excluded_counts |= _exclude_overlap(TEST_ROLE, target.test, [target.validation], "--validation")
    seen_domains = domains["source"] + domains["target"] + domains[VALIDATION_ROLE]
    for domain in domains["unseen"]:
        excluded_counts |= _exclude_overlap("unseen", domain, seen_domains, "--source, --target or --validation")
    return RunData(classes, domains["source"], targets, domains["unseen"], fingerprint, excluded_counts)


def _match_to_targets(role: str, domains: list[Domain], target_names: list[str]) -> dict[str, Domain]:
    if unlabelled_names := [domain.name for domain in domains if not domain.has_labels]:
        raise InputError(
            f"--{role} needs labels that match the model's classes, and {format_names(unlabelled_names)} has none."
        )
    if len(target_names) == len(domains) == 1:
        return {target_names[0]: domains[0]}
    check_unique_names([domain.name for domain in domains])
    if unknown_names := [domain.name for domain in domains if domain.name not in target_names]:
        raise InputError(
            f"Name the target of --{role} {format_names(unknown_names)}, as in --{role} {target_names[0]}=PATH."
        )
    return {domain.name: domain for domain in domains}


def _exclude_overlap(role: str, domain: Domain, seen_domains: Sequence[Domain], seen_roles: str) -> dict[str, int]:
    """Exclude from the accuracy of `domain` the images that training or selection has seen."""
    excluded_count = domain.unlabel_shared_images(seen_domains)
    if excluded_count and not domain.has_labels:
        raise InputError(
            f"Every labelled image of --{role} {domain.name!r} is also in {seen_roles}, so its accuracy would not be "
            f"held out. Give --{role} other images."
        )
    return {f"--{role} {domain.name}": excluded_count} if excluded_count else {}
