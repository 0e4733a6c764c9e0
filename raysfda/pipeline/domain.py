"""A domain in a run: its files, its image stores, and the labels that stay on the driver."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from raysfda.data.classes import UNLABELLED, match_labels
from raysfda.data.listing import Listing, escape_surrogates
from raysfda.data.pixels import Preprocessing
from raysfda.data.store import ContentHashIndex, IngestedStore, hash_contents, ingest_images
from raysfda.naming import compute_digest
from raysfda.runs.image_table import ImageTable


@dataclass
class Domain:
    hash_index: ContentHashIndex
    listing_labels: np.ndarray  # The class index of each listed image, or UNLABELLED.
    _stores: dict[Preprocessing, IngestedStore] = field(default_factory=dict)

    @classmethod
    def read(cls, listing: Listing, classes: Sequence[str]) -> "Domain":
        listing_labels = match_labels(listing, classes)
        return cls(hash_contents(listing), listing_labels)

    @property
    def name(self) -> str:
        return self.hash_index.listing.name

    @property
    def has_labels(self) -> bool:
        return bool((self.listing_labels != UNLABELLED).any())

    @property
    def labels(self) -> np.ndarray:
        """The labels in store order. Call `ensure_store` first."""
        return self.listing_labels[self._listing_indices]

    @property
    def _listing_indices(self) -> np.ndarray:
        """All stores of a domain hold the same images in the same order."""
        return next(iter(self._stores.values())).positions

    def compute_fingerprint(self) -> dict[str, str]:
        labels = self.listing_labels[self.hash_index.order]
        # Copies of one file can have different labels, in any order in the listing.
        sorted_labels = labels[np.lexsort((labels, self.hash_index.hashes))]
        return {"images": self.hash_index.digest, "labels": compute_digest(sorted_labels.tolist())}

    def ensure_store(self, preprocessing: Preprocessing) -> str:
        """Decode the images if necessary, and return the key of their store."""
        if preprocessing not in self._stores:
            self._stores[preprocessing] = ingest_images(self.hash_index, preprocessing)
        return self._stores[preprocessing].key

    def unlabel_shared_images(self, other_domains: Sequence["Domain"]) -> int:
        """Remove the label of each image that is also in `other_domains`, and return how many were removed."""
        other_hashes = np.concatenate([domain.hash_index.hashes for domain in other_domains])
        indices = self.hash_index.order[np.isin(self.hash_index.hashes, other_hashes)]
        labelled_count = int((self.listing_labels[indices] != UNLABELLED).sum())
        self.listing_labels[indices] = UNLABELLED
        return labelled_count

    def make_image_table(self) -> ImageTable:
        indices = self._listing_indices
        paths = [escape_surrogates(self.hash_index.listing.paths[index]) for index in indices]
        hashes = self.hash_index.hashes[np.isin(self.hash_index.order, indices)].tolist()
        return ImageTable(paths, indices, hashes, self.labels)
